//! Searching for a source port: for an SNAT, or for a flow whose routed tuple another flow has.

use sluice_ebpf::{
    Direction, Event, FlowKey, Options, Port, Proto, Snat, Ticks, Tuple,
    policy::ingress::HostSocket,
};

use super::{
    evict::{self, Need},
    previous, table,
};
use crate::{
    kernel::{self, InsertError, Map, Skb, single},
    maps,
    packet::{Packet, PortSearch, checked_once},
};

// Ports are tried at random: first those that the host does not use, then all, and last with `Need::Urgent`. With
// 60,000 of the default 61,744 taken, the search misses a free port once in a billion flows.
const PREFERRED_TRIES: u32 = 32;
const FREE_TRIES: u32 = 768;
const ALL_TRIES: u32 = FREE_TRIES + 64;

/// How long a destination is taken to have no free port. Otherwise each packet of a flood would cost a whole search.
const EXHAUSTED: Ticks = Ticks::seconds(1);

/// Asks `try_port` for the port in the low bits of its argument.
const EXACTLY: u32 = 1 << 16;

/// SCTP's ports are under a CRC, and other protocols have none.
#[inline(always)]
pub fn can_change(proto: Proto) -> bool {
    proto == Proto::TCP || proto == Proto::UDP || proto.is_icmp()
}

/// Prepares a search on behalf of the packet's source port. As in netfilter, a privileged port stays privileged, since
/// servers such as NFS check that.
#[inline(always)]
pub fn prepare(packet: &mut Packet, options: Options, snat: Snat) {
    let tuple = packet.tuple();
    let (first, last) = match tuple.sport.number() {
        _ if tuple.proto.is_icmp() || options.contains(Options::CHOSEN_PORTS) => (1, 0),
        ..512 => (1, 511),
        512..1024 => (600, 1023),
        _ => (1, 0),
    };
    packet.search = PortSearch { first, len: last + 1 - first, snat };
}

/// Claims `port` if it is free. `PortsExhausted` says that it is not.
///
/// For an SNAT, `packet.key` is the reply at ingress and `packet.flow` its flow; an alias is added. Otherwise
/// `packet.draft` is added as a record. Either way the port is left in `record.after`.
#[inline(always)]
pub fn claim(skb: Skb, packet: &mut Packet, port: Port) -> Result<(), Event> {
    try_port(skb, packet, EXACTLY | u32::from(port.0))
}

checked_once! {
    /// The same for any port that `prepare` allows.
    pub fn search as search_ports(skb, packet) {
        let (Some(counts), Some(secret)) = (single(&maps::flow_counts), maps::secret()) else {
            return Err(Event::NoMemory);
        };
        let after = &packet.record.after;
        let [hash, _] = secret.holder_cells(&after.destination());
        let index = kernel::opaque((hash ^ u32::from(packet.search.len)).into()) as usize;
        let exhausted = counts.field(|counts| &counts.exhausted[index % counts.exhausted.len()]);
        let result = try_range(skb, packet, 0, PREFERRED_TRIES);
        if result != Err(Event::PortsExhausted) {
            return result;
        }
        if packet.now.since(exhausted.get()) > EXHAUSTED {
            let result = try_range(skb, packet, PREFERRED_TRIES, FREE_TRIES);
            if result != Err(Event::PortsExhausted) {
                return result;
            }
            exhausted.set(packet.now);
        }
        try_range(skb, packet, FREE_TRIES, ALL_TRIES)
    }
}

#[inline(always)]
fn try_range(skb: Skb, packet: &mut Packet, first: u32, end: u32) -> Result<(), Event> {
    for _ in first..end {
        let result = try_port(skb, packet, first);
        if result != Err(Event::PortsExhausted) {
            return result;
        }
    }
    Err(Event::PortsExhausted)
}

checked_once! {
    fn try_port as try_one_port(skb, packet, attempt) {
        let port = if attempt >= EXACTLY { Port(attempt as u16) } else { random_port(&packet.search, attempt)? };
        let is_urgent = attempt == FREE_TRIES || !can_change(packet.tuple().proto);
        let need = if is_urgent { Need::Urgent } else { Need::Mild };
        packet.record.after.sport = port;
        let claimed = if packet.search.snat == Snat::NONE {
            packet.draft.routed_port = port;
            claim_record(packet, need)
        } else {
            packet.key.dport = port;
            // The host's own packet may keep its own socket's port.
            let is_own = packet.search.snat == Snat::HOST && attempt >= EXACTLY;
            claim_alias(skb, packet, need, is_own)
        };
        claimed.map_err(|error| refusal(error, Event::PortsExhausted))
    }
}

#[inline(always)]
fn random_port(search: &PortSearch, attempt: u32) -> Result<Port, Event> {
    let random = kernel::random();
    if search.len != 0 {
        return Ok(Port::new(search.first + kernel::below(search.len.into(), random) as u16));
    }
    let pool = single(&maps::port_pool).ok_or(Event::NoMemory)?.constant();
    let len = if attempt < PREFERRED_TRIES { pool.preferred } else { pool.len };
    Ok(pool.ports[kernel::opaque(kernel::below(len, random)) as usize % pool.ports.len()])
}

#[inline(always)]
pub fn refusal(error: InsertError, if_exists: Event) -> Event {
    match error {
        InsertError::Exists => if_exists,
        InsertError::Full => Event::FlowTableFull,
        InsertError::NoMemory => Event::NoMemory,
    }
}

#[inline(always)]
fn claim_record(packet: &mut Packet, need: Need) -> Result<(), InsertError> {
    let routed: &Tuple = &packet.record.after;
    packet.flow.key = maps::secret().ok_or(InsertError::NoMemory)?.record_key(routed);
    // A hairpin from a port to the same port could not be told from its own reply.
    if routed.source() == routed.destination()
        || previous::has(routed, Direction::EGRESS)
        || !evict::reclaim(packet.flow.key, need)
    {
        return Err(InsertError::Exists);
    }
    table::insert(&mut packet.draft, packet.flow.key)
}

#[inline(always)]
fn claim_alias(skb: Skb, packet: &Packet, need: Need, is_own: bool) -> Result<(), InsertError> {
    let alias = maps::secret().ok_or(InsertError::NoMemory)?.alias_key(&packet.key);
    if !free_alias(alias, need)
        || previous::has(&packet.key, Direction::INGRESS)
        || (!is_own && skb.host_socket(&packet.key) != HostSocket::None)
    {
        return Err(InsertError::Exists);
    }
    table::insert_alias(alias, packet.flow.key)
}

/// Whether `alias` is free, once the flow that has it has been removed if `need` allows.
#[inline(never)]
pub fn free_alias(alias: FlowKey, need: Need) -> bool {
    let Some(flow) = maps::flow_aliases.at(&alias).map(|alias| alias.get().flow) else {
        return true;
    };
    // An alias outlives its record only if the kernel once refused to delete it.
    evict::reclaim(flow, need) && table::remove_alias(alias, flow)
}
