//! What is timed on the data path, and on which kinds of node.

use sluice_tests::{Family, Network};

use super::workload::Workload;

#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    PodToPod,
    ClusterIp,
    /// To a backend on another node.
    NodePort,
    Masqueraded,
    /// To a backend on another node.
    BalancerIp,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub workload: Workload,
    pub path: Path,
    pub cpus: usize,
}

impl Case {
    /// Every workload on every path, on one CPU.
    pub fn all() -> impl Iterator<Item = Self> {
        const PATHS: [Path; 4] =
            [Path::PodToPod, Path::ClusterIp, Path::NodePort, Path::Masqueraded];
        Workload::ALL
            .into_iter()
            .flat_map(|workload| PATHS.map(|path| Self { workload, path, cpus: 1 }))
    }

    pub fn through_a_balancer() -> impl Iterator<Item = Self> {
        Workload::ALL.into_iter().map(|workload| Self { workload, path: Path::BalancerIp, cpus: 1 })
    }

    pub const BOTH_CORES: Self =
        Self { workload: Workload::Connection, path: Path::ClusterIp, cpus: 2 };

    pub fn name(self) -> String {
        let path = match self.path {
            Path::PodToPod => "pod to pod",
            Path::ClusterIp => "ClusterIP",
            Path::NodePort => "NodePort",
            Path::Masqueraded => "masqueraded",
            Path::BalancerIp => "balancer IP",
        };
        format!(
            "{}, {path}{}",
            self.workload.name(),
            if self.cpus > 1 { ", both cores" } else { "" }
        )
    }
}

/// The conditions of one table of figures.
#[derive(Clone, Copy)]
pub struct Setting {
    pub title: &'static str,
    pub network: Network,
    pub family: Family,
    /// The nodes have two stateful forward rules and a nat chain, as a CNI leaves them.
    pub is_tracking: bool,
}

pub const ROUTED: Setting = Setting {
    title: "time over plain routing",
    network: Network::Routed,
    family: Family::V4,
    is_tracking: true,
};
pub const IPV6: Setting = Setting { title: "the same, IPv6", family: Family::V6, ..ROUTED };
pub const UNTRACKED: Setting =
    Setting { title: "the same, nodes with no rules", is_tracking: false, ..ROUTED };
pub const BRIDGE: Setting =
    Setting { title: "the same, bridged pods", network: Network::Bridge, ..ROUTED };
pub const VXLAN: Setting = Setting { title: "the same, VXLAN", network: Network::Vxlan, ..ROUTED };
pub const FORWARDING: Setting = Setting { title: "the same, by forwarding", ..ROUTED };
