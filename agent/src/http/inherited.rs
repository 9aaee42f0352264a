//! Listening sockets that outlive an `exec`, so that a restart in place closes no port. Clients wait in the backlog.

use std::{
    env, io,
    net::SocketAddr,
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
    process::Command,
    sync::{Arc, Mutex, Weak},
};

use socket2::Socket;
use tokio::net::TcpListener;

use crate::sync::lock;

const VARIABLE: &str = "SLUICE_INHERITED_LISTENERS";

/// This process's listeners.
static OPEN: Mutex<Vec<Weak<Mutex<Option<TcpListener>>>>> = Mutex::new(Vec::new());
/// The last process's, until they are asked for.
static UNCLAIMED: Mutex<Vec<(SocketAddr, Socket)>> = Mutex::new(Vec::new());

pub(super) fn register(listener: &Arc<Mutex<Option<TcpListener>>>) {
    let mut open = lock(&OPEN);
    open.retain(|listener| listener.strong_count() > 0);
    open.push(Arc::downgrade(listener));
}

/// Lets `command` inherit every listener, for as long as the result lives.
pub fn pass_to(command: &mut Command) -> io::Result<Vec<OwnedFd>> {
    let mut copies = Vec::new();
    // A copy is not closed by `exec`.
    for listener in lock(&OPEN).iter().filter_map(Weak::upgrade) {
        copies.extend(lock(&listener).as_ref().map(nix::unistd::dup).transpose()?);
    }
    for (_, socket) in &*lock(&UNCLAIMED) {
        copies.push(nix::unistd::dup(socket)?);
    }
    let numbers = Vec::from_iter(copies.iter().map(|fd| fd.as_raw_fd().to_string()));
    command.env(VARIABLE, numbers.join(","));
    Ok(copies)
}

/// Call it once, before the process opens anything.
pub fn adopt() {
    let numbers = env::var(VARIABLE).unwrap_or_default();
    for socket in numbers.split(',').filter_map(|number| own(number.parse().ok()?)) {
        let addr = socket.set_cloexec(true).and_then(|()| socket.local_addr());
        lock(&UNCLAIMED).extend(addr.ok().and_then(|addr| Some((addr.as_socket()?, socket))));
    }
}

#[expect(unsafe_code, reason = "an inherited descriptor has no owner yet")]
fn own(fd: RawFd) -> Option<Socket> {
    let is_socket = std::fs::read_link(format!("/proc/self/fd/{fd}"))
        .is_ok_and(|target| target.to_string_lossy().starts_with("socket:"));
    // SAFETY: it is open, and this process has opened no socket yet. The standard streams are left out.
    (fd > 2 && is_socket).then(|| unsafe { Socket::from_raw_fd(fd) })
}

pub fn holds(port: u16) -> bool {
    lock(&UNCLAIMED).iter().any(|(addr, _)| addr.port() == port)
}

/// Takes the socket that listens on `addr`. Failing that, it closes those that are in the way.
pub(super) fn claim(addr: SocketAddr) -> Option<Socket> {
    let mut unclaimed = lock(&UNCLAIMED);
    if let Some(index) = unclaimed.iter().position(|(held, _)| *held == addr) {
        return Some(unclaimed.swap_remove(index).1);
    }
    let is_wide = |addr: &SocketAddr| addr.ip().is_unspecified();
    let overlaps = |held: &SocketAddr| match (held.is_ipv4() == addr.is_ipv4(), held.is_ipv6()) {
        (true, _) => is_wide(held) || is_wide(&addr),
        // `::` may cover IPv4 too.
        (false, is_ipv6) => {
            is_wide(held) != is_wide(&addr) && is_wide(if is_ipv6 { held } else { &addr })
        }
    };
    unclaimed.retain(|(held, _)| held.port() != addr.port() || !overlaps(held));
    None
}

pub fn close_unclaimed() {
    lock(&UNCLAIMED).clear();
}
