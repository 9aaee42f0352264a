//! The proxies that are compared.

use std::path::PathBuf;

use sluice_tests::{Node, Proxy};

use crate::shell::root;

/// A proxy and its flags.
#[derive(Clone, Copy)]
pub struct Contender {
    pub name: &'static str,
    pub proxy: Proxy,
    pub flags: &'static [&'static str],
}

pub const SLUICE: Contender = Contender { name: "sluice", proxy: Proxy::Sluice, flags: &[] };
pub const SLUICE_SLOW: Contender =
    Contender { name: "sluice, fast path off", proxy: Proxy::Sluice, flags: &["--fast-path=off"] };
pub const DIRECT: Contender =
    Contender { name: "sluice, direct", flags: &["--forwarding=direct"], ..SLUICE };
pub const TUNNEL: Contender =
    Contender { name: "sluice, tunnel", flags: &["--forwarding=tunnel"], ..SLUICE };
pub const NFTABLES: Contender = Contender { name: "nftables", proxy: Proxy::Nftables, flags: &[] };
pub const IPTABLES: Contender = Contender { name: "iptables", proxy: Proxy::Iptables, flags: &[] };

impl Contender {
    /// Starts it, with its own defaults, without waiting.
    pub fn launch(self, node: &Node) {
        let agent = node
            .agent
            .set_proxy(self.proxy)
            .set_binary(chosen_binary().unwrap_or_else(|| root().join("target/release/sluice")));
        agent
            .omit_flag("--iptables-min-sync-period")
            .set_flags(self.flags.iter().copied())
            .launch();
    }

    /// Stops it and removes all that it put in the kernel.
    pub fn remove(self, node: &Node) {
        node.agent.kill();
        if self.proxy == Proxy::Sluice {
            node.agent.cli(&["cleanup"]);
        } else {
            node.nft("flush ruleset");
        }
    }
}

/// The build that `SLUICE_BIN` names, to measure in place of this checkout's.
pub fn chosen_binary() -> Option<PathBuf> {
    std::env::var_os("SLUICE_BIN").map(PathBuf::from)
}
