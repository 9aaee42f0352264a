//! Changing single entries of the kernel's connection tracking table.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use netlink_packet_core::{NLA_F_NESTED, NLM_F_CREATE, NLM_F_EXCL};
use netlink_sys::protocols::NETLINK_NETFILTER;
use sluice_ebpf::Tuple;

use super::netlink::{Netlink, attribute, find_attribute};

const COUNT: &str = "/proc/sys/net/netfilter/nf_conntrack_count";
const NEW_ENTRY: u16 = 1 << 8;
pub(super) const GET_ENTRY: u16 = (1 << 8) | 1;
const DELETE_ENTRY: u16 = (1 << 8) | 2;
pub(super) const ORIGINAL: u16 = 1;
pub(super) const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const SOURCE_NAT: u16 = 6;
const TIMEOUT: u16 = 7;
const DESTINATION_NAT: u16 = 13;

const ESTABLISHED: u8 = 3;
const BE_LIBERAL: u8 = 0x08;

/// The packets of one direction, as they reach conntrack. Either direction finds the entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub protocol: u8,
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Key {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }
}

impl From<Tuple> for Key {
    fn from(tuple: Tuple) -> Self {
        let [from, to] = [tuple.source(), tuple.destination()].map(|end| end.socket_addr());
        Self { protocol: tuple.proto.0, from, to }
    }
}

/// The source and destination of the packets that one end sends, before any NAT.
pub type Direction = (SocketAddr, SocketAddr);

/// The table of the network namespace in which it is first used.
#[derive(Default)]
pub struct Entries {
    netlink: Option<Netlink>,
}

impl Entries {
    /// Ask this first: a request would load conntrack on a node that lacks it.
    pub fn exist() -> bool {
        Path::new(COUNT).exists()
    }

    /// Zero without conntrack.
    pub fn count() -> u64 {
        fs::read_to_string(COUNT).ok().and_then(|count| count.trim().parse().ok()).unwrap_or(0)
    }

    /// Whether there is such an entry, of a TCP connection that neither end has closed.
    pub fn is_established(&mut self, key: Key) -> io::Result<bool> {
        let mut is_established = false;
        let asked = self.netlink()?.get(GET_ENTRY, &body(key, &[]), |message| {
            is_established =
                tcp_state(message.body.get(4..).unwrap_or_default()) == Some(ESTABLISHED);
        });
        Ok(is_found(asked)? && is_established)
    }

    /// The requests of the entry that has `key` in either direction, before netfilter's NAT and after it.
    pub fn translation(&mut self, key: Key) -> io::Result<Option<(Key, Key)>> {
        let mut found = None;
        let asked = self.netlink()?.get(GET_ENTRY, &body(key, &[]), |message| {
            let entry = message.body.get(4..).unwrap_or_default();
            let [request, reply] = [ORIGINAL, REPLY]
                .map(|way| direction(entry, way).map(|(from, to)| Key { from, to, ..key }));
            found = request.zip(reply.map(Key::reversed));
        });
        is_found(asked).map(|_| found)
    }

    /// Adds an entry that sends the packets of `key` to `destination`.
    pub fn add(&mut self, key: Key, destination: SocketAddr, seconds: u32) -> io::Result<()> {
        let details =
            [tuple(REPLY, key.reversed()), timeout(seconds), nat(DESTINATION_NAT, destination)];
        self.netlink()?.change(NEW_ENTRY, NLM_F_CREATE | NLM_F_EXCL, &body(key, &details))
    }

    /// Adds the entry of an established TCP connection, whose requests `key` become `translated`.
    pub fn add_established(&mut self, key: Key, translated: Key, seconds: u32) -> io::Result<()> {
        /// `IPS_SEEN_REPLY`, `IPS_ASSURED` and `IPS_CONFIRMED`
        const ANSWERED: u32 = 0b1110;
        // Conntrack has seen none of its sequence numbers.
        let flags_and_mask = [BE_LIBERAL; 2];
        let tcp = [
            attribute(1, &[ESTABLISHED]),
            attribute(4, &flags_and_mask),
            attribute(5, &flags_and_mask),
        ];
        let mut details = vec![
            tuple(REPLY, key.reversed()),
            timeout(seconds),
            attribute(STATUS, &ANSWERED.to_be_bytes()),
            nest(PROTOCOL_INFO, &[nest(1, &tcp)]),
        ];
        details.extend((translated.to != key.to).then(|| nat(DESTINATION_NAT, translated.to)));
        details.extend((translated.from != key.from).then(|| nat(SOURCE_NAT, translated.from)));
        self.netlink()?.change(NEW_ENTRY, NLM_F_CREATE | NLM_F_EXCL, &body(key, &details))
    }

    /// Returns whether there was such an entry.
    pub fn delete(&mut self, key: Key) -> io::Result<bool> {
        is_found(self.netlink()?.change(DELETE_ENTRY, 0, &body(key, &[])))
    }

    /// Stops conntrack from judging a TCP connection's packets by their sequence numbers, and sets the time that the
    /// entry has left. Returns whether there was such an entry.
    pub fn make_liberal(&mut self, key: Key, seconds: Option<u32>) -> io::Result<bool> {
        /// With these two, conntrack would shorten the timeout and refuse a reset, by acknowledgements it has missed.
        const DATA_UNACKNOWLEDGED: u8 = 0x10;
        const MAX_ACK_SET: u8 = 0x20;
        let flags_and_mask = [BE_LIBERAL, BE_LIBERAL | DATA_UNACKNOWLEDGED | MAX_ACK_SET];
        // `CTA_PROTOINFO_TCP`, with the flags of the original and of the reply direction.
        let tcp = nest(1, &[attribute(4, &flags_and_mask), attribute(5, &flags_and_mask)]);
        let details = [nest(PROTOCOL_INFO, &[tcp]), seconds.map(timeout).unwrap_or_default()];
        is_found(self.netlink()?.change(NEW_ENTRY, 0, &body(key, &details)))
    }

    fn netlink(&mut self) -> io::Result<&mut Netlink> {
        Ok(match &mut self.netlink {
            Some(netlink) => netlink,
            none => none.insert(Netlink::open_protocol(NETLINK_NETFILTER)?),
        })
    }
}

/// `CTA_PROTOINFO_TCP_STATE`, from an entry's attributes.
pub(super) fn tcp_state(entry: &[u8]) -> Option<u8> {
    [PROTOCOL_INFO, 1, 1].into_iter().try_fold(entry, find_attribute)?.first().copied()
}

fn nested<'a>(attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().copied().try_fold(attributes, find_attribute)
}

pub(super) fn direction(entry: &[u8], way: u16) -> Option<Direction> {
    const ADDRESSES: u16 = 1;
    const PORTS: u16 = 2;
    let end = |v4, v6, port| {
        let addr = match nested(entry, &[way, ADDRESSES, v4]) {
            Some(bytes) => IpAddr::from(*bytes.first_chunk::<4>()?),
            None => IpAddr::from(*nested(entry, &[way, ADDRESSES, v6])?.first_chunk::<16>()?),
        };
        let port = u16::from_be_bytes(*nested(entry, &[way, PORTS, port])?.first_chunk()?);
        Some(SocketAddr::new(addr, port))
    };
    Some((end(1, 3, 2)?, end(2, 4, 3)?))
}

fn is_found(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true),
    }
}

fn body(key: Key, details: &[Vec<u8>]) -> Vec<u8> {
    let family = if key.from.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    [vec![family as u8, 0, 0, 0], tuple(ORIGINAL, key), details.concat()].concat()
}

fn timeout(seconds: u32) -> Vec<u8> {
    attribute(TIMEOUT, &seconds.to_be_bytes())
}

fn nest(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &attributes.concat())
}

/// An address, as the attribute that its family has.
fn address(v4_kind: u16, v6_kind: u16, addr: IpAddr) -> Vec<u8> {
    match addr {
        IpAddr::V4(addr) => attribute(v4_kind, &addr.octets()),
        IpAddr::V6(addr) => attribute(v6_kind, &addr.octets()),
    }
}

/// `CTA_TUPLE_IP` with the source and destination, then `CTA_TUPLE_PROTO` with the protocol and both ports.
fn tuple(direction: u16, Key { protocol, from, to }: Key) -> Vec<u8> {
    let addresses = [address(1, 3, from.ip()), address(2, 4, to.ip())];
    let ports = [
        attribute(1, &[protocol]),
        attribute(2, &from.port().to_be_bytes()),
        attribute(3, &to.port().to_be_bytes()),
    ];
    nest(direction, &[nest(1, &addresses), nest(2, &ports)])
}

/// `CTA_NAT_V4_MINIP` or `CTA_NAT_V6_MINIP`, then `CTA_NAT_PROTO` with the lowest and highest port.
fn nat(kind: u16, to: SocketAddr) -> Vec<u8> {
    let port = to.port().to_be_bytes();
    let ports = nest(3, &[attribute(1, &port), attribute(2, &port)]);
    nest(kind, &[address(1, 4, to.ip()), ports])
}
