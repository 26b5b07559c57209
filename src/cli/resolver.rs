//! Makes the lookup of hosts and users safe in a statically linked binary.

/// Restricts glibc to its built-in lookups. Call this before any other thread starts.
///
/// By default, glibc loads the modules that `/etc/nsswitch.conf` names. Those are built for the
/// host's glibc, and can crash a binary that has another one linked in.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
#[allow(unsafe_code)]
pub fn use_built_in_modules() {
    use std::ffi::{c_char, c_int};

    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: the declaration is that of <nss.h>, and both strings are static and end in NUL.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

#[cfg(not(all(target_env = "gnu", target_feature = "crt-static")))]
pub fn use_built_in_modules() {}
