//! Headers as they lie on the wire. Multi-byte fields are in network byte order.

use bytemuck::{Pod, Zeroable};
use sluice_ebpf::{Addr, Port, Proto};

use super::checksum::Sum;

pub const ETHERNET_LEN: u32 = 14;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv4 {
    pub version_and_words: u8,
    pub tos: u8,
    pub len: u16,
    pub id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub proto: Proto,
    pub checksum: u16,
    pub src: u32,
    pub dst: u32,
}

impl Ipv4 {
    pub const LEN: u32 = 20;
    pub const CHECKSUM_AT: u32 = 10;
    pub const OFFSET: u16 = 0x1fff_u16.to_be();
    pub const MORE_FRAGMENTS: u16 = 0x2000_u16.to_be();
    pub const DONT_FRAGMENT: u16 = 0x4000_u16.to_be();

    #[inline(always)]
    pub fn with_checksum(self) -> Self {
        let checksum =
            Sum::of_words::<5>(bytemuck::must_cast(Self { checksum: 0, ..self })).checksum();
        Self { checksum, ..self }
    }

    #[inline(always)]
    pub fn is_fragment(&self) -> bool {
        self.fragment & (Self::MORE_FRAGMENTS | Self::OFFSET) != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv6 {
    pub version_and_flow: u32,
    pub payload_len: u16,
    pub next: Proto,
    pub hop_limit: u8,
    pub src: Addr,
    pub dst: Addr,
}

impl Ipv6 {
    pub const LEN: u32 = 40;
    pub const ADDRESSES_AT: u32 = 8;

    /// A mapped address on the wire must not be taken for an IPv4 flow's.
    #[inline(always)]
    pub fn is_valid(&self) -> bool {
        u32::from_be(self.version_and_flow) >> 28 == 6 && !self.src.is_v4() && !self.dst.is_v4()
    }
}

/// The start of any IPv6 extension header, with the fragment header's names.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Extension {
    pub next: Proto,
    pub len: u8,
    pub fragment: u16,
    pub id: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tcp {
    pub sport: Port,
    pub dport: Port,
    pub seq: u32,
    pub ack: u32,
    pub words: u8,
    pub control: u8,
    pub window: u16,
    pub checksum: u16,
    pub urgent: u16,
}

impl Tcp {
    pub const LEN: u32 = 20;
}

/// A UDP header. TCP and SCTP begin with the same ports.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Udp {
    pub sport: Port,
    pub dport: Port,
    pub len: u16,
    pub checksum: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Icmp {
    pub kind: u8,
    pub code: u8,
    pub checksum: u16,
    pub id: Port,
    pub sequence: u16,
}

impl Icmp {
    pub const LEN: u32 = 8;
    pub const ID_AT: u32 = 4;
}

/// Where a transport header has its Internet checksum, or zero if it has none.
#[inline(always)]
pub fn checksum_offset(proto: Proto) -> u32 {
    match proto {
        Proto::TCP => 16,
        Proto::UDP => 6,
        Proto::ICMP | Proto::ICMPV6 => 2,
        _ => 0,
    }
}
