//! The maps, as the shared decisions read them.

use sluice_ebpf::{
    Addr, AddressRoles, DestinationClass, Endpoint, Exposure, Frontend, Link, Marked, MemberKey,
    Membership, PortId, RangeKey, SourceKey, policy::Lookup,
};

use crate::{
    kernel::{Map, element, unlikely},
    maps,
};

#[derive(Clone, Copy)]
pub struct Maps;

#[inline(always)]
fn passes_prefilter(key: &impl Marked) -> bool {
    let mark = key.mark();
    unlikely(
        element(&maps::address_prefilter, mark.word())
            .is_none_or(|word| word.get() & mark.bit() != 0),
    )
}

impl Lookup for Maps {
    #[inline(always)]
    fn roles(self, addr: &Addr) -> AddressRoles {
        if passes_prefilter(addr) {
            maps::addresses.or_default(addr)
        } else {
            AddressRoles::empty()
        }
    }

    #[inline(never)]
    fn frontend(self, key: &Endpoint, found: &mut Frontend) -> bool {
        maps::frontends.copy(key, found)
    }

    #[inline(always)]
    fn exposure(self, endpoint: &Endpoint) -> Exposure {
        if passes_prefilter(endpoint) {
            maps::targets.or_default(endpoint)
        } else {
            Exposure::empty()
        }
    }

    #[inline(never)]
    fn membership(self, port: PortId, backend: &Endpoint) -> Membership {
        maps::members.or_default(&MemberKey { port, backend: *backend })
    }

    #[inline(always)]
    fn has_source(self, key: &SourceKey) -> bool {
        maps::sources.at(key).is_some()
    }

    #[inline(never)]
    fn range(self, addr: &Addr) -> DestinationClass {
        maps::ranges.or_default(&RangeKey::host(*addr))
    }

    #[inline(always)]
    fn backend_node(self, backend: &Addr, found: &mut Addr) -> bool {
        maps::backend_nodes.at(backend).map(|node| *found = node.get()).is_some()
    }

    #[inline(always)]
    fn peer_answers(self, addr: &Addr) -> Option<bool> {
        maps::tunnel_peers.at(addr).map(|peer| peer.get().answers != 0)
    }

    #[inline(always)]
    fn link<T: Default>(self, ifindex: u32, look: impl FnOnce(&Link) -> T) -> T {
        maps::links.at(&ifindex).map_or_else(T::default, |link| link.read(look))
    }
}
