//! Services: frontends, their backends, and what clients remember about them.

use bytemuck::{Pod, Zeroable};

use super::{Addr, Endpoint, Port, RangeKey, Tick, Ticks, prefilter::spread};

/// Names one port of one Service in one family, for as long as the Service exists. Zero is none.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct PortId(pub u64);

/// Names a set of backends, after its Service port and policy, or a set of source ranges, after its content. Zero is none.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct SetId(pub u64);

super::macros::flags! {
    /// What a backend is to a Service port.
    Membership: u8 {
        /// It may keep the UDP flows that it has.
        SERVING = 1,
        /// It takes new flows under the Cluster policy.
        CLUSTER = 2,
        /// It takes new flows under the Local policy.
        LOCAL = 4,
        /// Its `nodeName` is not this node's.
        REMOTE = 8,
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct BackendSet {
    pub id: SetId,
    pub len: u32,
    /// The flag that the set's backends have in the `members` map.
    pub membership: Membership,
    pub padding: [u8; 3],
}

super::macros::flags! {
    FrontendFlags: u8 {
        /// No endpoint is usable anywhere: refuse new flows instead of dropping them.
        REFUSE = 1,
        CLUSTER_IP = 2,
        NODE_PORT = 4,
        EXTERNAL_IP = 8,
        LOAD_BALANCER = 16,
        /// A ClusterIP of `--exempt-addresses`: it is served only while no socket of the host listens there.
        EXEMPT = 32,
    }
}

/// All that a new flow needs to know, so that one map update switches a frontend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Frontend {
    pub port: PortId,
    /// For this node's pods and the host.
    pub internal: BackendSet,
    /// For clients that arrive by an uplink.
    pub external: BackendSet,
    /// The source ranges that may connect; zero admits everyone.
    pub sources: SetId,
    /// The timeout of ClientIP affinity; zero is none.
    pub affinity: Ticks,
    pub flags: FrontendFlags,
    pub balancing: Balancing,
    pub padding: [u8; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct BackendKey {
    pub set: SetId,
    pub slot: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct MemberKey {
    pub port: PortId,
    pub backend: Endpoint,
}

super::macros::flags! {
    /// Which clients can reach a backend through a Service. A direct flow from such a client could get the same
    /// reply tuple as one of its Service flows, so it needs a record too.
    Exposure: u8 {
        INTERNAL = 1,
        EXTERNAL = 2,
    }
}

/// A key of the trie of load balancers' source ranges.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct SourceKey {
    bits: u32,
    padding: u32,
    pub set: SetId,
    addr: Addr,
}

impl SourceKey {
    #[inline(always)]
    pub const fn new(set: SetId, range: RangeKey) -> Self {
        Self { bits: range.bits + 64, padding: 0, set, addr: range.addr }
    }

    pub const fn range(&self) -> RangeKey {
        RangeKey { bits: self.bits.saturating_sub(64), padding: 0, addr: self.addr }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct AffinityKey {
    pub port: PortId,
    /// The host is one client, [`Addr::UNSPECIFIED`], whichever of its addresses it sends from.
    pub client: Addr,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Affinity {
    pub backend: Endpoint,
    pub used: Tick,
    pub padding: u32,
}

impl Affinity {
    /// Stands in for a random number when this record is replaced. CPUs that replace it at once all get the same one,
    /// and so pick the same backend.
    #[inline(always)]
    pub fn seed(&self, client: &Addr) -> u32 {
        let mixed = spread(client.folded().swap_bytes() ^ self.backend.addr.folded()) >> 32;
        (spread(spread(mixed ^ u64::from(self.used.0)) >> 32) >> 32) as u32
    }
}

/// `namespace/name:port`, padded with zeros. Only people read it.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct PortName([u8; 192]);

impl PortName {
    pub fn new(text: &str) -> Self {
        let mut name = Self::zeroed();
        name.0.iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte);
        name
    }

    pub fn as_str(&self) -> &str {
        core::str::from_utf8(&self.0).unwrap_or_default().trim_end_matches('\0')
    }
}

impl core::fmt::Debug for PortName {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.pad(self.as_str())
    }
}

/// What a `healthCheckNodePort`, which is the key, last answered. A restarted agent answers from it at once.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct HealthReport {
    pub service: PortName,
    /// Ready local endpoints for IPv4 and IPv6; negative for a family that the Service lacks.
    pub local_endpoints: [i32; 2],
}

/// What a socket dialled and where it was sent instead.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Peer {
    pub frontend: Endpoint,
    pub backend: Endpoint,
    pub port: PortId,
}

impl Peer {
    /// A refused client is sent to this unassigned port of the host, so that the kernel refuses it in the usual way.
    /// Before Linux 5.18 a hook can only fail a call with `EPERM`.
    pub const CLOSED_PORT: Port = Port::new(4);
}

/// The Services that an unconnected UDP socket has sent to most recently.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct DatagramPeers {
    pub peers: [Peer; DatagramPeers::LEN],
    /// Counts the peers ever added; the oldest is overwritten.
    pub added: u64,
}

impl DatagramPeers {
    pub const LEN: usize = 32;
}

super::macros::flags! {
    /// What a Service has asked for, beside a random backend and an SNAT.
    Balancing: u8 {
        MAGLEV = 1,
        LEAST_CONNECTIONS = 2,
        OUTLIER_DETECTION = 4,
        /// An external client's flow goes to a remote backend in the tunnel.
        FORWARD = 8,
        /// All of its replies come back that way.
        RETURN = 16,
    }
}

impl Balancing {
    /// With either of these, the backends have rows in `loads`.
    pub const WATCHED: Self = Self::LEAST_CONNECTIONS.union(Self::OUTLIER_DETECTION);
    /// With any of these, the choice is more than one random number.
    pub const CHOICE: Self = Self::WATCHED.union(Self::MAGLEV);
}
