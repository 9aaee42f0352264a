//! A Service's annotations as the programs read them.

use std::net::IpAddr;

use sluice_ebpf::{Balancing, FrontendFlags};

use crate::model::{
    Algorithm, Balancer, Cluster, Endpoint, Family, Forwarding, Protocol, TrafficPolicy,
};

pub fn flags(
    balancer: Balancer,
    kind: FrontendFlags,
    protocol: Protocol,
    policy: TrafficPolicy,
) -> Balancing {
    // Under a Local policy no flow goes to another node.
    let may_forward = kind != FrontendFlags::CLUSTER_IP
        && protocol != Protocol::Sctp
        && policy == TrafficPolicy::Cluster;
    Balancing::MAGLEV.when(balancer.algorithm == Algorithm::Maglev)
        | Balancing::LEAST_CONNECTIONS.when(balancer.algorithm == Algorithm::LeastConnections)
        | Balancing::OUTLIER_DETECTION.when(balancer.outlier_detection)
        | Balancing::FORWARD.when(may_forward && balancer.forwarding != Forwarding::Snat)
        | Balancing::RETURN.when(may_forward && balancer.forwarding == Forwarding::Tunnel)
}

/// What a frontend with these flags does.
pub fn of_flags(flags: Balancing) -> Balancer {
    Balancer {
        forwarding: match flags {
            _ if flags.contains(Balancing::RETURN) => Forwarding::Tunnel,
            _ if flags.contains(Balancing::FORWARD) => Forwarding::Direct,
            _ => Forwarding::Snat,
        },
        algorithm: match flags {
            _ if flags.contains(Balancing::MAGLEV) => Algorithm::Maglev,
            _ if flags.contains(Balancing::LEAST_CONNECTIONS) => Algorithm::LeastConnections,
            _ => Algorithm::Random,
        },
        outlier_detection: flags.contains(Balancing::OUTLIER_DETECTION),
    }
}

/// The tunnel's far end for a remote endpoint.
pub(super) fn node_address(cluster: &Cluster, endpoint: &Endpoint) -> Option<IpAddr> {
    let node = cluster.node(endpoint.node)?;
    let mut addresses = node.internal_ips.iter().chain(&node.external_ips).copied();
    addresses.find(|&addr| Family::of(addr) == Family::of(endpoint.addr))
}
