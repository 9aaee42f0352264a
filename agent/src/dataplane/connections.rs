//! The connections to Services that are open now. The programs keep no list of those that they translate at
//! `connect()`, since that would cost every connection. The kernel's lists of sockets stand in.

use std::{collections::HashMap, io};

use sluice_ebpf::{Endpoint, FlowState, MemberKey, Peer, Proto};

use super::{
    Maps,
    flows::now,
    sock_diag::{SockDiag, Socket, state},
};
use crate::host::Namespaces;

/// A socket that was sent straight to a backend.
pub struct TranslatedSocket {
    pub client: Endpoint,
    pub peer: Peer,
    /// The state that a flow would have.
    pub state: FlowState,
}

/// Those of the host and of `pods`.
pub fn translated_sockets(maps: &Maps, pods: &Namespaces) -> io::Result<Vec<TranslatedSocket>> {
    use state::*;
    let tcp = || {
        let states = [ESTABLISHED, SYN_SENT, FIN_WAIT_1, FIN_WAIT_2, CLOSE_WAIT];
        SockDiag::open()?.list(Proto::TCP, &states, Some(&maps.socket_peers))
    };
    let mut sockets = tcp()?;
    for pod in &pods.others {
        sockets.extend(pod.run(tcp)?);
    }
    // A kernel may be able to list TCP and not UDP.
    let udp = SockDiag::open()?.list(Proto::UDP, &[ESTABLISHED], None).unwrap_or_default();
    for socket in udp {
        sockets.push(Socket::with_stored(socket, maps.udp_peers.get(&socket.cookie())?));
    }
    let translated = |socket: Socket| {
        let peer = socket.stored.filter(|peer| peer.backend == socket.remote())?;
        let state = match socket.state {
            _ if peer.backend.proto == Proto::UDP => FlowState::Stream,
            ESTABLISHED => FlowState::Established,
            SYN_SENT => FlowState::SynSent,
            _ => FlowState::CloseWait,
        };
        let is_refused = peer.backend.port == Peer::CLOSED_PORT;
        (!is_refused).then(|| TranslatedSocket { client: socket.local(), peer, state })
    };
    Ok(sockets.into_iter().filter_map(translated).collect())
}

/// How many each backend has, on any path. It walks the flow table.
pub fn count_open(maps: &Maps, pods: &Namespaces) -> io::Result<HashMap<MemberKey, u64>> {
    let (timeouts, now, mut open) = (maps.config.single()?.timeouts, now()?, HashMap::new());
    let mut count = |port, backend, state| {
        use FlowState::*;
        if !matches!(state, SynSent | SynReceived | SctpHandshake | LastAck | TimeWait | Close) {
            *open.entry(MemberKey { port, backend }).or_default() += 1;
        }
    };
    maps.flows.scan(|_, flow| {
        if flow.service.0 != 0 && flow.status.is_alive() && flow.idle(now) < flow.timeout(&timeouts)
        {
            count(flow.service, flow.backend(), flow.state());
        }
        true
    })?;
    for TranslatedSocket { peer, state, .. } in translated_sockets(maps, pods)? {
        count(peer.port, peer.backend, state);
    }
    Ok(open)
}
