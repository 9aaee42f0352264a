//! Services and their EndpointSlices.

use std::{fmt, net::IpAddr, sync::Arc, time::SystemTime};

use ipnet::IpNet;

use super::{BalancerWishes, Family, NodeId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TrafficPolicy {
    #[default]
    Cluster,
    Local,
}

/// A Service that sluice proxies: it has a ClusterIP and no ignore label.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub uid: Arc<str>,
    /// Seconds since the epoch. When two Services claim a frontend, the older one keeps it.
    pub created: i64,
    /// At most one per family.
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
    pub external_ips: Vec<IpAddr>,
    /// Only those with `ipMode: VIP`.
    pub load_balancer_ips: Vec<IpAddr>,
    /// Who may use the balancer's IPs.
    pub source_ranges: Vec<IpNet>,
    /// Who may use the NodePorts. `None` is anyone, and an empty list nobody.
    pub node_port_sources: Option<Box<[IpNet]>>,
    pub internal_policy: TrafficPolicy,
    pub external_policy: TrafficPolicy,
    /// The timeout of ClientIP affinity.
    pub affinity_seconds: Option<u32>,
    pub health_check_node_port: Option<u16>,
    pub balancer: BalancerWishes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    /// The name of the Service, in the slice's namespace.
    pub service: Arc<str>,
    pub family: Family,
    pub ports: Vec<SlicePort>,
    pub endpoints: Vec<Endpoint>,
    /// The `last-change-trigger-time` annotation: when the change behind this version happened.
    pub triggered: Option<SystemTime>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlicePort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub addr: IpAddr,
    /// Its `nodeName` is this node's name.
    pub local: bool,
    pub node: NodeId,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub hints: Option<Box<Hints>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    pub nodes: Vec<Box<str>>,
    pub zones: Vec<Box<str>>,
}
