//! The real stores, as the end-to-end tests start them.

pub use cutover_test_support::{Consul, DEADLINE, Etcd, Relay};

/// Has no effect: the harness itself fails a test whose server is missing.
macro_rules! need {
    ($server:expr) => {
        $server
    };
}
pub(crate) use need;
