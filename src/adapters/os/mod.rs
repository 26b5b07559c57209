//! Small services of the operating system that the other adapters share.

pub mod causes;
pub mod clock;
pub mod machine;
pub mod missing;
pub mod secret_file;
pub mod serve;
