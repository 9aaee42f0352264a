//! `cargo xtask test`.

use std::process::Command;

use anyhow::Result;
use sluice_tests::{Kubeadm, Kubelet, Network, Proxy, sandbox};

use crate::shell::{Run, cargo, is_root, step};
use crate::{build, image, released, setup};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// What the nodes run: sluice, or kube-proxy as nftables or iptables (scenarios only)
    #[arg(long, default_value = "sluice")]
    proxy: Proxy,
    /// Use only this pod network: bridge, routed or vxlan (scenarios only)
    #[arg(long)]
    network: Option<Network>,
    /// Run each scenario on just one of its pod networks (scenarios only)
    #[arg(long, conflicts_with = "network")]
    one_network: bool,
    /// Arguments for the test programs, such as --list or --test-threads=2
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    setup::run()?;
    if options.proxy == Proxy::Sluice {
        build::debug()?;
        released::build()?;
    }
    let mut test = cargo();
    // The images cost a release build, so only a run that wants their scenarios makes them.
    let wants = |topic| {
        options.proxy == Proxy::Sluice
            && options.filter.as_ref().is_none_or(|filter| filter.contains(topic))
    };
    if wants("kubelet") || wants("kubeadm") {
        test.env(Kubelet::ARCHIVES, std::env::join_paths(image::for_tests()?)?);
    }
    if wants("kubeadm") {
        image::kubeadm::build()?;
        test.env(Kubeadm::IMAGES, image::kubeadm::directory());
    }
    step("Running the tests");
    test.args(["test", "--workspace", "--no-fail-fast"]);
    with_root_runner(&mut test)?;
    if options.proxy != Proxy::Sluice || options.network.is_some() || options.one_network {
        test.args(["--test", "scenarios"]);
    }
    test.env("SLUICE_TEST_PROXY", options.proxy.name());
    test.envs(options.network.map(|network| ("SLUICE_TEST_NETWORK", network.name())));
    test.envs(options.one_network.then_some(("SLUICE_TEST_ONE_NETWORK", "1")));
    test.arg("--").args(&options.filter).args(&options.arguments).run()
}

/// Has cargo run the test programs through sudo. The build stays the user's, and so does target/.
pub fn with_root_runner(cargo: &mut Command) -> Result<&mut Command> {
    if !is_root() {
        cargo.arg(format!("--config=target.'cfg(unix)'.runner={:?}", sandbox::sudo()?));
    }
    Ok(cargo)
}
