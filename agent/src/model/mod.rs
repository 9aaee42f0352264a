//! What sluice knows about a cluster: small validated types, with nothing of Kubernetes' wire format.

mod balancing;
mod cluster;
mod family;
mod node;
mod object;
mod service;

pub use balancing::{Algorithm, Balancer, BalancerWishes, Forwarding, NodeId};
pub use cluster::{Changes, Cluster};
pub use family::Family;
pub use node::{DeviceKind, Node, Pod, ServiceCidr};
pub use object::{Kind, Name, Object, Problem, Update};
pub use service::{
    Endpoint, Hints, Protocol, Service, ServicePort, Slice, SlicePort, TrafficPolicy,
};
