//! What discovery has found.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::manifest::{Discover, Endpoint};

/// The servers, or why they are not known.
pub type Lookup = Result<Arc<BTreeSet<Endpoint>>, String>;

/// A source is missing here until its first lookup has ended.
pub type Lookups = BTreeMap<Discover, Lookup>;
