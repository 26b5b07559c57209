//! Chooses ports that nothing else will take before the test binds them.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Mutex;

/// A loopback port below the ephemeral range, reserved against other test processes until this one exits.
pub fn free_port() -> u16 {
    // A port is reserved by binding an abstract Unix socket that is named after it. Only one socket
    // can have that name, and the kernel frees it when the process ends, even by a crash.
    static CLAIMS: Mutex<Vec<UnixDatagram>> = Mutex::new(Vec::new());
    for _ in 0..1000 {
        let port = fastrand::u16(20_000..32_000);
        let name = SocketAddr::from_abstract_name(format!("cutover-test-port-{port}")).unwrap();
        if let Ok(claim) = UnixDatagram::bind_addr(&name)
            && TcpListener::bind(("127.0.0.1", port)).is_ok()
        {
            CLAIMS.lock().unwrap().push(claim);
            return port;
        }
    }
    panic!("no free port between 20000 and 32000");
}
