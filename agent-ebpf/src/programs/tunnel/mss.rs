//! Lowering a SYN's maximum segment size, so that TCP fits the tunnel without any ICMP.

use sluice_ebpf::{Event, Proto, TunnelHeader};

use super::route;
use crate::{
    kernel::{Skb, opaque},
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
/// What a SYN without the option asks for.
const DEFAULT_SEGMENT_SIZE: u16 = 536;

#[inline(always)]
fn is_syn(packet: &Packet) -> bool {
    packet.has(SYN) && packet.tuple().proto == Proto::TCP
}

/// For the link `ifindex`, which any tunnel of this connection would use, and an MTU of at most `most`. Other packets
/// than SYNs are left alone.
#[inline(always)]
pub fn fit_link(skb: Skb, packet: &mut Packet, ifindex: u32, most: u16) {
    if is_syn(packet) {
        let _ = clamp(skb, packet, skb.mtu_of(ifindex).min(most.into()));
    }
}

/// The same for the route to `packet.tunnel.peer`.
#[inline(always)]
pub fn fit_route(skb: Skb, packet: &mut Packet) {
    if is_syn(packet)
        && let Some(mtu) = route::mtu(skb, packet)
    {
        let _ = clamp(skb, packet, mtu.into());
    }
}

/// Both at once. Returns the MTU that the SYN's segment size fits now.
#[inline(always)]
pub fn fit_link_and_route(skb: Skb, packet: &mut Packet) -> Option<u16> {
    if !is_syn(packet) {
        return None;
    }
    let route = route::mtu(skb, packet).map_or(u32::MAX, u32::from);
    clamp(skb, packet, route.min(skb.mtu_of(skb.ifindex()))).ok().map(|()| packet.mtu)
}

checked_once! {
    /// Leaves in `packet.mtu` the smallest MTU at which segments of the resulting size fit the tunnel.
    fn clamp as clamp_segment_size(skb, packet, mtu) {
        let headers = &packet.headers;
        let header_len = if headers.is_v4 { Ipv4::LEN } else { Ipv6::LEN } + Tcp::LEN;
        let overhead = TunnelHeader::overhead(headers.is_v4) + header_len;
        let most = mtu.checked_sub(overhead).ok_or(Event::NoRoute)?.min(0xffff) as u16;
        packet.mtu = DEFAULT_SEGMENT_SIZE + overhead as u16;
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
            let size = u16::from_be_bytes([high, low]);
            packet.mtu = size.min(most).saturating_add(overhead as u16);
            if size <= most {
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
