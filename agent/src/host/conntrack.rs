//! Reading the kernel's connection tracking table.

use std::{io, ops::RangeInclusive};

use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{
    ctnetlink::{Direction, Entries, GET_ENTRY, ORIGINAL, REPLY, direction, tcp_state},
    netlink::Netlink,
};

/// `struct nfgenmsg`, for every family.
const HEADER: [u8; 4] = [0; 4];
/// The TCP states from `SYN_RECV` to `CLOSE_WAIT`, in which a connection can still carry data.
const OPEN: RangeInclusive<u8> = 2..=5;

/// Visits both directions of each open TCP connection.
pub fn tcp_connections(mut visit: impl FnMut(Direction)) -> io::Result<()> {
    // Check /proc first, because a netlink request would load conntrack on a node that lacks it.
    if Entries::count() == 0 {
        return Ok(());
    }
    let mut netlink = Netlink::open_protocol(NETLINK_NETFILTER)?;
    let dumped = netlink.dump(GET_ENTRY, &HEADER, |message| {
        let entry = message.body.get(HEADER.len()..).unwrap_or_default();
        if tcp_state(entry).is_some_and(|state| OPEN.contains(&state)) {
            [ORIGINAL, REPLY]
                .into_iter()
                .filter_map(|way| direction(entry, way))
                .for_each(&mut visit);
        }
    });
    dumped.map(drop)
}
