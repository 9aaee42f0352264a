//! What a Service may ask of the balancer, by annotation or by the flags' defaults.

use std::hash::{DefaultHasher, Hasher};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// How an external client's flow gets to a backend on another node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Forwarding {
    #[default]
    Snat,
    Direct,
    Tunnel,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Algorithm {
    #[default]
    Random,
    Maglev,
    LeastConnections,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Balancer {
    pub forwarding: Forwarding,
    pub algorithm: Algorithm,
    pub outlier_detection: bool,
}

/// A Service's annotations. `None` takes the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BalancerWishes {
    pub forwarding: Option<Forwarding>,
    pub algorithm: Option<Algorithm>,
    pub outlier_detection: Option<bool>,
}

impl BalancerWishes {
    pub fn or(self, defaults: Balancer) -> Balancer {
        Balancer {
            forwarding: self.forwarding.unwrap_or(defaults.forwarding),
            algorithm: self.algorithm.unwrap_or(defaults.algorithm),
            outlier_detection: self.outlier_detection.unwrap_or(defaults.outlier_detection),
        }
    }
}

/// A hash of a Node's name. Every endpoint has one, and a name would cost each an allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeId(u64);

impl NodeId {
    pub fn of(name: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write(name.as_bytes());
        Self(hasher.finish())
    }
}
