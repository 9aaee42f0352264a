//! `kubectl sluice`: this binary under the name `kubectl-sluice`, which asks the agents' pods.

mod doctor;
mod explain;
mod kubectl;

use std::{
    ffi::OsString,
    io::{IsTerminal, stdin, stdout},
    os::unix::process::CommandExt,
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};

use self::kubectl::Kubectl;
use super::output::unless_unread;

/// Debug a cluster that runs sluice
#[derive(Parser)]
#[command(name = "kubectl-sluice", bin_name = "kubectl sluice", version)]
struct Plugin {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    kubectl: Kubectl,
}

#[derive(Subcommand)]
enum Command {
    /// Check every node, and group equal findings
    Doctor(doctor::Args),
    /// Say what would become of a new connection, on the client's node and on the backends'
    Explain(explain::Args),
    /// Run any of sluice's commands on one node, as in `on NODE top`
    On {
        node: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
}

pub fn is_called() -> bool {
    std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("kubectl-sluice"))
}

pub fn run() -> Result<ExitCode> {
    let Plugin { command, kubectl } = Plugin::parse();
    match command {
        Command::Doctor(args) => doctor::run(&kubectl, &args),
        Command::Explain(args) => {
            unless_unread(explain::run(&kubectl, &args)).map(|()| ExitCode::SUCCESS)
        }
        Command::On { node, command } => {
            let pod = kubectl
                .agents()?
                .remove(&node)
                .with_context(|| format!("no sluice pod runs on {node}"))?;
            let mut exec = kubectl.exec(&pod, stdin().is_terminal() && stdout().is_terminal());
            Err(exec.args(command).exec()).context("cannot run kubectl")
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_command_is_well_formed() {
        <super::Plugin as clap::CommandFactory>::command().debug_assert();
    }
}
