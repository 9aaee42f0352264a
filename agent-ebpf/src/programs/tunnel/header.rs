//! The outer headers.

use bytemuck::Zeroable;
use sluice_ebpf::{Event, Proto, TunnelFlags, TunnelHeader, TunnelKind};

use crate::{
    kernel::Skb,
    packet::{
        ETHERNET_LEN, Packet,
        wire::{Ipv4, Ipv6, Udp},
    },
};

const HOP_LIMIT: u8 = 64;

/// Fills the room before the inner packet. The inner checksums make an outer UDP checksum needless.
#[inline(never)]
pub fn write_headers(skb: Skb, packet: &Packet, kind: TunnelKind) -> Result<(), Event> {
    let (outer, tunnel) = (&packet.record.after, &packet.tunnel);
    // A packet that is yet to be cut up can be too long for these fields. Its segments get their own.
    let len_from = |start: u32| u16::try_from(skb.len() - start).unwrap_or(0).to_be();
    let transport = if packet.headers.is_v4 {
        let ip = Ipv4 {
            version_and_words: 0x45,
            len: len_from(ETHERNET_LEN),
            fragment: Ipv4::DONT_FRAGMENT,
            ttl: HOP_LIMIT,
            proto: Proto::UDP,
            src: outer.src.v4(),
            dst: outer.dst.v4(),
            ..Zeroable::zeroed()
        };
        skb.store(ETHERNET_LEN, &ip.with_checksum(), true)?;
        ETHERNET_LEN + Ipv4::LEN
    } else {
        let ip = Ipv6 {
            version_and_flow: (6_u32 << 28).to_be(),
            payload_len: len_from(ETHERNET_LEN + Ipv6::LEN),
            next: Proto::UDP,
            hop_limit: HOP_LIMIT,
            src: outer.src,
            dst: outer.dst,
        };
        skb.store(ETHERNET_LEN, &ip, true)?;
        ETHERNET_LEN + Ipv6::LEN
    };
    let udp = Udp { sport: outer.sport, dport: outer.dport, len: len_from(transport), checksum: 0 };
    let header = TunnelHeader {
        flags: tunnel.flags & TunnelFlags::RETURN,
        backend_port: tunnel.backend.port,
        backend: tunnel.backend.addr,
        ..TunnelHeader::new(kind)
    };
    let [a, b, c]: [u64; 3] = bytemuck::must_cast(header);
    skb.store(transport, &[bytemuck::must_cast(udp), a, b, c], true)
}
