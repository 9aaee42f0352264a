//! Lowering a SYN's maximum segment size, so that TCP fits the tunnel without any ICMP.

use sluice_ebpf::{Event, Proto, TunnelHeader};

use crate::{
    kernel::{LOOPBACK, Route, Skb, opaque},
    maps,
    packet::{
        Packet, checked_once,
        checksum::Sum,
        control::SYN,
        wire::{Ipv4, Ipv6, Tcp, checksum_offset},
    },
};

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const MAXIMUM_SEGMENT_SIZE: u8 = 2;
const MOST_OPTION_BYTES: u32 = 40;

#[inline(always)]
fn is_syn(packet: &Packet) -> bool {
    packet.has(SYN) && packet.tuple().proto == Proto::TCP
}

/// For the link `ifindex`, which any tunnel of this connection would use. Other packets than SYNs are left alone.
#[inline(always)]
pub fn fit_link(skb: Skb, packet: &mut Packet, ifindex: u32) {
    if is_syn(packet) {
        let _ = clamp(skb, packet, skb.mtu_of(ifindex));
    }
}

/// The same for the route to `packet.tunnel.peer`.
#[inline(always)]
pub fn fit_route(skb: Skb, packet: &mut Packet) {
    if is_syn(packet) && find_mtu(skb, packet) == Err(Event::TooBig) {
        let mtu = packet.mtu.into();
        let _ = clamp(skb, packet, mtu);
    }
}

checked_once! {
    /// The kernel tells a route's MTU only of a packet that is too big for it.
    fn find_mtu as find_tunnel_mtu(skb, packet) {
        let src = maps::settings().and_then(|config| config.node.like(&packet.tunnel.peer));
        let mut route = Route::from_to(&src.ok_or(Event::NoSourceAddress)?, &packet.tunnel.peer, LOOPBACK);
        let found = route.find_for(skb, u16::MAX);
        packet.mtu = route.mtu();
        found
    }
}

checked_once! {
    fn clamp as clamp_segment_size(skb, packet, mtu) {
        let headers = &packet.headers;
        let header_len = if headers.is_v4 { Ipv4::LEN } else { Ipv6::LEN } + Tcp::LEN;
        let room = mtu.checked_sub(TunnelHeader::overhead(headers.is_v4) + header_len);
        let most = room.ok_or(Event::NoRoute)?.min(0xffff) as u16;
        let (mut at, end) = (headers.transport + Tcp::LEN, headers.transport + u32::from(headers.data_offset));
        for _ in 0..MOST_OPTION_BYTES {
            let Some([kind, len, high, low]) = skb.load::<[u8; 4]>(at).filter(|_| at + 4 <= end) else { break };
            if kind == END {
                break;
            }
            if kind != MAXIMUM_SEGMENT_SIZE || len != 4 {
                at = opaque(u64::from(at) + if kind == NO_OPERATION { 1 } else { len.max(2).into() }) as u32;
                continue;
            }
            if u16::from_be_bytes([high, low]) <= most {
                break;
            }
            skb.store(at + 2, &most.to_be(), false)?;
            // At an odd offset, each byte is in the other half of a word.
            let word = |value: u16| Sum::of(if at % 2 == 0 { value } else { value.swap_bytes() });
            let change = word(most.to_be()) - word(u16::from_ne_bytes([high, low]));
            return skb.adjust_checksum(headers.transport + checksum_offset(Proto::TCP), change.to_u32(), false, Proto::TCP);
        }
        Ok(())
    }
}
