//! Following the TCP sockets that were sent straight to a backend.

use bytemuck::Zeroable;
use sluice_ebpf::Peer;

use super::{add_open, forgive, note_attempt, note_failure, row};
use crate::{kernel::TcpEvent, maps};

#[inline(always)]
pub fn follow(event: &TcpEvent<'_>) -> Option<()> {
    if !event.is_connect() && !event.is_state_change() {
        return None;
    }
    let peer =
        event.storage(&maps::watched_sockets).filter(|peer| peer.read(|peer| peer.port.0 != 0))?;
    let secret = maps::secret()?;
    let key = peer.read(|peer| secret.load_key(peer.port, &peer.backend.addr, peer.backend.port));
    let load = row(key)?;
    if event.is_connect() {
        if event.follow_states() {
            add_open(load, 1);
            note_attempt(load);
        }
        return None;
    }
    let (old, new) = event.states();
    match new {
        TcpEvent::ESTABLISHED => forgive(load),
        TcpEvent::CLOSE if old != TcpEvent::CLOSE => {
            if old == TcpEvent::SYN_SENT {
                note_failure(load);
            }
            add_open(load, -1);
            peer.set(Peer::zeroed());
        }
        _ => {}
    }
    None
}
