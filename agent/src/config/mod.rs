//! What the operator asked for: flags, kube-proxy's configuration file and ip-masq-agent's.

mod args;
mod conntrack;
mod discover;
mod ignored;
pub(crate) mod kube_proxy;
mod kubelet;
mod limits;
pub mod masquerade;
mod modes;
mod nodeport;
pub(crate) mod parse;
mod settings;
pub(crate) mod yaml;

pub use args::{DEFAULT_PIN_DIR, LogArgs, RunArgs, SourceArgs};
pub use conntrack::Sysctls;
pub use limits::{Limit, Limits};
pub use modes::{
    AttachMode, FastPathMode, LogFormat, MasqueradeMode, NatEngine, PodSocketLb, Takeover,
    UnallocatedAddresses,
};
pub use nodeport::NodePortAddresses;
pub use settings::{ApiAccess, FlowTimeouts, HEALTHZ_PORT, METRICS_PORT, ObjectSource, Settings};

#[cfg(test)]
mod tests;
