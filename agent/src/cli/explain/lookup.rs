//! The maps and the client, as the programs' own decisions read them.

use std::{cell::Cell, io};

use sluice_ebpf::{
    Addr, AddressRoles, DestinationClass, Endpoint, Exposure, Frontend, Link, MemberKey,
    Membership, PortId, RangeKey, SourceKey,
    policy::{Lookup, egress::Inspect, socket::Caller},
};

use crate::dataplane::Maps;

/// The decisions cannot fail, so a failed lookup is kept for later.
pub struct Reader<'a> {
    maps: &'a Maps,
    error: Cell<Option<io::Error>>,
}

impl<'a> Reader<'a> {
    pub fn new(maps: &'a Maps) -> Self {
        Self { maps, error: Cell::new(None) }
    }

    /// Fails if any lookup has.
    pub fn check(&self) -> io::Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    fn found<V>(&self, result: io::Result<Option<V>>) -> Option<V> {
        result.map_err(|error| self.error.set(Some(error))).ok().flatten()
    }
}

impl Lookup for &Reader<'_> {
    fn roles(self, addr: &Addr) -> AddressRoles {
        self.found(self.maps.addresses.get(addr)).unwrap_or_default()
    }

    fn frontend(self, key: &Endpoint, found: &mut Frontend) -> bool {
        self.found(self.maps.frontends.get(key)).map(|frontend| *found = frontend).is_some()
    }

    fn exposure(self, endpoint: &Endpoint) -> Exposure {
        self.found(self.maps.targets.get(endpoint)).unwrap_or_default()
    }

    fn membership(self, port: PortId, backend: &Endpoint) -> Membership {
        self.found(self.maps.members.get(&MemberKey { port, backend: *backend }))
            .unwrap_or_default()
    }

    fn has_source(self, key: &SourceKey) -> bool {
        self.found(self.maps.sources.get(key)).is_some()
    }

    fn range(self, addr: &Addr) -> DestinationClass {
        self.found(self.maps.ranges.get(&RangeKey::host(*addr))).unwrap_or_default()
    }

    fn backend_node(self, backend: &Addr, found: &mut Addr) -> bool {
        self.found(self.maps.backend_nodes.get(backend)).map(|node| *found = node).is_some()
    }

    fn peer_answers(self, addr: &Addr) -> Option<bool> {
        self.found(self.maps.tunnel_peers.get(addr)).map(|peer| peer.answers != 0)
    }

    fn link<T: Default>(self, ifindex: u32, look: impl FnOnce(&Link) -> T) -> T {
        self.found(self.maps.links.get(&ifindex)).as_ref().map_or_else(T::default, look)
    }
}

/// A socket of the host or of a pod.
#[derive(Clone, Copy)]
pub struct Socket {
    /// [`Socket::POD_NETNS`] for a pod.
    pub netns: u64,
    pub address: Option<Addr>,
    /// Its pod is in the `pods` map.
    pub is_listed: bool,
    /// A socket of the host listens where it dials.
    pub finds_listener: bool,
}

impl Socket {
    /// A pod's real cookie cannot be read from outside its namespace.
    pub const POD_NETNS: u64 = u64::MAX;
}

impl Caller for Socket {
    fn netns(self) -> u64 {
        self.netns
    }

    fn bound_address(self, _: &Addr) -> Option<Addr> {
        self.address
    }

    fn pod_address(self, _: &Addr, found: &mut Addr) -> bool {
        self.address.filter(|_| self.is_listed).map(|address| *found = address).is_some()
    }

    fn has_listener(self, _: &Endpoint) -> bool {
        self.finds_listener
    }
}

/// The first packet of a flow, from a port that nothing else uses.
#[derive(Clone, Copy)]
pub struct FirstPacket {
    pub was_sent_to_backend: bool,
}

impl Inspect for FirstPacket {
    fn is_unreserved(self) -> bool {
        true
    }

    fn has_host_flow(self) -> bool {
        false
    }

    fn was_sent_to_backend(self) -> bool {
        self.was_sent_to_backend
    }
}
