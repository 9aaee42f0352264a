//! `cargo xtask`: sets up, builds, tests and demonstrates sluice. One file for each subcommand.

mod arch;
mod bench;
mod bpf;
mod build;
mod demo;
mod demo_kubeadm;
mod image;
mod lint;
mod released;
mod setup;
mod shell;
mod soak;
mod test;
mod vm;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install what building and testing need
    Setup,
    /// Build target/release/sluice, a static binary
    Build,
    /// Build target/release/sluice-image.tar, an OCI archive
    Image {
        /// amd64, arm64, or both for an image index [default: this machine's]
        #[arg(long, value_delimiter = ',')]
        arch: Vec<arch::Arch>,
    },
    /// Run the unit tests, the packet tests and the scenarios
    Test(test::Options),
    /// Run the packet tests and scenarios on one of Debian's kernels, under QEMU
    Vm(vm::Options),
    /// Check formatting, and run clippy on the workspace and the eBPF programs
    Lint,
    /// Run a debugging command on the demo cluster, this machine or a real node
    Bpf(bpf::Options),
    /// Start a two-node cluster and show connections going through it
    Demo(demo::Options),
    /// Measure sluice beside kube-proxy
    Bench(bench::Options),
    /// Make a million connections while endpoints change, and count faults and leaked entries
    Soak(soak::Options),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Setup => setup::run(),
        Task::Build => build::release().map(drop),
        Task::Image { arch } => image::run(&arch).map(drop),
        Task::Test(options) => test::run(&options),
        Task::Vm(options) => vm::run(&options),
        Task::Lint => lint::run(),
        Task::Bpf(options) => bpf::run(&options),
        Task::Demo(options) => demo::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Soak(options) => soak::run(&options),
    }
}
