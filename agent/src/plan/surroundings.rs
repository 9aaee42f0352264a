//! The node and its settings, as far as Services depend on them.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::model::Balancer;

/// What a Service's plan depends on, beside the Service and its slices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Surroundings {
    pub node_name: String,
    /// The Node has been seen at some time.
    pub node_exists: bool,
    pub zone: Option<Box<str>>,
    pub node_addresses: Vec<IpAddr>,
    /// `None` allows any.
    pub allowed_external_ips: Option<Vec<IpNet>>,
    pub exempt_addresses: Vec<IpNet>,
    /// Empty admits any client.
    pub nodeport_source_ranges: Vec<IpNet>,
    pub balancer: Balancer,
}
