//! The Services that an unconnected socket has sent to.

use sluice_ebpf::{DatagramPeers, Peer};

use crate::kernel::Shared;

#[inline(always)]
pub fn find(
    known: Shared<DatagramPeers>,
    is_wanted: impl Fn(&Peer) -> bool,
) -> Option<Shared<Peer>> {
    (0..DatagramPeers::LEN)
        .map(|index| known.field(|known| &known.peers[index]))
        .find(|peer| peer.read(&is_wanted))
}
