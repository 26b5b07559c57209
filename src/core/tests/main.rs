//! The tests of the core that read the repository's files. They share one binary, since each further
//! one takes time to link.

mod golden;
mod module_order;
