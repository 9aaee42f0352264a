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

/// Visits each open TCP connection, with the directions of its requests and of its replies.
pub fn tcp_connections(mut visit: impl FnMut(Direction, Direction)) -> io::Result<()> {
    // Check /proc first, because a netlink request would load conntrack on a node that lacks it.
    if Entries::count() == 0 {
        return Ok(());
    }
    let mut netlink = Netlink::open_protocol(NETLINK_NETFILTER)?;
    let dumped = netlink.dump(GET_ENTRY, &HEADER, |message| {
        let entry = message.body.get(HEADER.len()..).unwrap_or_default();
        if tcp_state(entry).is_some_and(|state| OPEN.contains(&state))
            && let [Some(requests), Some(replies)] =
                [ORIGINAL, REPLY].map(|way| direction(entry, way))
        {
            visit(requests, replies);
        }
    });
    dumped.map(drop)
}
