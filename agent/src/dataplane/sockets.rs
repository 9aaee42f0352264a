//! The host's sockets. A connected UDP socket was translated once, at `connect()`, and cannot follow a change of
//! backends. So one whose backend is gone is aborted: its owner gets one error and connects again.

use std::io;

use sluice_ebpf::{
    Addr, AddressRoles, Endpoint, FrontendFlags, MemberKey, Membership, Peer, Proto,
};

use super::{
    Maps,
    sock_diag::{SockDiag, state},
};

/// Whether a TCP or UDP socket listens on `at`'s port, at its address or at a wildcard that covers it.
pub fn has_listener(at: &Endpoint) -> io::Result<bool> {
    let state = match at.proto {
        Proto::TCP => state::LISTEN,
        Proto::UDP => state::CLOSE,
        _ => return Ok(false),
    };
    let covering = [at.addr, at.addr.wildcard(), Addr::UNSPECIFIED];
    let sockets = SockDiag::open()?.list(at.proto, &[state], None)?;
    let is_v4 = at.addr.ip().is_ipv4();
    let mut ends = sockets.iter().filter(|it| !(is_v4 && it.is_v6_only)).map(|it| it.local());
    Ok(ends.any(|end| end.port == at.port && covering.contains(&end.addr)))
}

/// Returns how many sockets were aborted.
pub fn abort_stale(maps: &Maps) -> io::Result<usize> {
    let (mut diag, mut aborted) = (SockDiag::open()?, 0);
    for socket in diag.list(Proto::UDP, &[state::ESTABLISHED], None)? {
        let peer = maps.udp_peers.get(&socket.cookie())?;
        if is_stale(maps, socket.local().addr, socket.remote(), peer)? {
            aborted += usize::from(diag.abort(&socket)?);
        }
    }
    Ok(aborted)
}

fn is_stale(
    maps: &Maps,
    source: Addr,
    connected_to: Endpoint,
    peer: Option<Peer>,
) -> io::Result<bool> {
    // Source ranges might turn the socket away again, and it would be aborted for nothing at every change.
    let would_be_served = |frontend: &Endpoint| {
        let frontend = maps.frontends.get(frontend)?;
        io::Result::Ok(
            frontend.is_some_and(|frontend| frontend.internal.len > 0 && frontend.sources.0 == 0),
        )
    };
    let Some(peer) = peer.filter(|peer| peer.backend == connected_to) else {
        return Ok(
            would_be_served(&connected_to)? && !works_untranslated(maps, source, connected_to)?
        );
    };
    let membership = maps.members.get(&MemberKey { port: peer.port, backend: peer.backend })?;
    if membership.is_none() && peer.backend.port == Peer::CLOSED_PORT {
        // It was refused.
        let node_port =
            Endpoint::new(peer.frontend.addr.wildcard(), peer.frontend.port, Proto::UDP);
        return Ok(would_be_served(&peer.frontend)? || would_be_served(&node_port)?);
    }
    Ok(!membership.is_some_and(|membership| membership.intersects(Membership::SERVING)))
}

/// Whether a socket that is connected to a frontend itself gets answers, as one that is older than the Service may.
fn works_untranslated(maps: &Maps, source: Addr, frontend: Endpoint) -> io::Result<bool> {
    let is_hosts = |addr| {
        io::Result::Ok(maps.addresses.get(addr)?.unwrap_or_default().contains(AddressRoles::HOST))
    };
    if !is_hosts(&frontend.addr)? {
        // Its packets are translated as they leave.
        return is_hosts(&source);
    }
    let flags = maps.frontends.get(&frontend)?.unwrap_or_default().flags;
    Ok(flags.contains(FrontendFlags::EXEMPT) && has_listener(&frontend)?)
}
