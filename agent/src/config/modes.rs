//! The values of flags that choose among a few words.

use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum MasqueradeMode {
    #[default]
    Auto,
    Ipv4,
    Ipv6,
    All,
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum PodSocketLb {
    #[default]
    Auto,
    All,
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum AttachMode {
    #[default]
    Auto,
    Tcx,
    Clsact,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum NatEngine {
    #[default]
    Auto,
    Bpf,
    Conntrack,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FastPathMode {
    #[default]
    Auto,
    On,
    Off,
}

/// When an agent that stands by takes the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, serde::Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Takeover {
    #[default]
    Auto,
    Label,
    /// For `sluice preflight`. The agent changes nothing outside its maps.
    #[value(skip)]
    Never,
}

/// What becomes of a packet for an address that is in a ServiceCIDR, and that no Service has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum UnallocatedAddresses {
    #[default]
    Drop,
    Route,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}
