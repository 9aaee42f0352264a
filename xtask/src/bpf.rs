//! `cargo xtask bpf`: the debugging commands, on the demo cluster, this machine or a real cluster's node.

use std::fs;
use std::io::{IsTerminal, stdin, stdout};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sluice_tests::tools;

use crate::shell::{Run, as_root};
use crate::{build, demo, setup};

const AGENT_PODS: &str = "app.kubernetes.io/name=sluice";

#[derive(clap::Args)]
pub struct Options {
    /// The node to look at [default in the demo: node1]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Where the node is [default: the kept demo if there is one, else the cluster if --node is given, else local]
    #[arg(long, value_name = "PLACE")]
    on: Option<Place>,
    /// The namespace of the agent's pods, in a real cluster
    #[arg(long, default_value = "kube-system")]
    namespace: String,
    /// prog, link, map, services, flows, node, explain, top, trace or doctor, and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Place {
    /// The cluster of `cargo xtask demo --keep`
    Demo,
    /// This machine
    Local,
    /// The cluster of kubectl's current context
    Cluster,
}

pub fn run(options: &Options) -> Result<()> {
    let demo = kept_demo();
    let default = match (&demo, &options.node) {
        (Some(_), _) => Place::Demo,
        (None, Some(_)) => Place::Cluster,
        (None, None) => Place::Local,
    };
    let mut command = match options.on.unwrap_or(default) {
        Place::Demo => {
            let pid = demo.context("no demo is up; start one with `cargo xtask demo --keep`")?;
            let mut nsenter = as_root("nsenter");
            nsenter.args(["-t", &pid, "-m", "-p", "sh", demo::ENTER]);
            nsenter.args([options.node.as_deref().unwrap_or("node1"), "sluice"]);
            nsenter
        }
        Place::Local => {
            ensure!(options.node.is_none(), "--on local takes no --node");
            setup::compiler().and_then(|()| build::debug())?;
            as_root(&tools::sluice().to_string_lossy())
        }
        Place::Cluster => in_agent_pod(options)?,
    };
    let is_object = ["prog", "link", "map"].contains(&options.command[0].as_str());
    command.args(is_object.then_some("bpf")).args(&options.command);
    // In this process's place, so that the exit status and signals are the command's own.
    Err(command.exec()).with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// The running demo's process id. The file outlives the demo, so the command line is checked too.
fn kept_demo() -> Option<String> {
    let pid = fs::read_to_string(demo::pid_file()).ok()?;
    let arguments = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
    ["demo", "--keep"].iter().all(|word| arguments.split('\0').any(|a| a == *word)).then_some(pid)
}

fn in_agent_pod(options: &Options) -> Result<Command> {
    let node = options.node.as_ref().context("say which of the cluster's nodes with --node")?;
    let program = tools::find("kubectl").context("kubectl is missing: run `cargo xtask setup`")?;
    let kubectl = || {
        let mut kubectl = Command::new(&program);
        kubectl.args(["--namespace", &options.namespace]);
        kubectl
    };
    let pods = kubectl()
        .args(["get", "pods", "--output=name", "--selector", AGENT_PODS])
        .arg(format!("--field-selector=spec.nodeName={node},status.phase=Running"))
        .read()?;
    let pod = pods.lines().next().with_context(|| {
        format!("no pod labelled {AGENT_PODS} in {} runs on {node}", options.namespace)
    })?;
    let mut exec = kubectl();
    exec.args(["exec", pod, "--container=sluice"]);
    // Only through a terminal does Ctrl-C reach a trace.
    exec.args((stdin().is_terminal() && stdout().is_terminal()).then_some("-it"));
    exec.args(["--", "sluice"]);
    Ok(exec)
}
