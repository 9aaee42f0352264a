//! `cargo xtask vm`: runs the packet tests and scenarios on one of Debian's kernels, under QEMU.
//!
//! The guest has no network card. Its root is this machine's, read-only, so it runs the same tools and binaries.

mod kernel;
mod qemu;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use sluice_tests::{Value, tools};

use self::kernel::{Kernel, Series};
use crate::shell::{Run, cargo, root, step};
use crate::{build, released, setup};

const TOOLS: &[(&str, &str)] =
    &[("busybox", "busybox-static"), ("modprobe", "kmod"), ("xz", "xz-utils")];

/// How many times longer than usual the tests wait under emulation.
const SLOWDOWN: u32 = 8;

#[derive(clap::Args)]
pub struct Options {
    /// Run the tests whose names contain this, instead of those that depend most on the kernel
    filter: Option<String>,
    /// Which of Debian's kernels to boot
    #[arg(long, default_value = "6.1")]
    kernel: Series,
    /// Run every test that needs no API server
    #[arg(long, conflicts_with = "filter")]
    all: bool,
    /// Of the scenarios, run only those that need a feature which many kernels lack
    #[arg(long, conflicts_with_all = ["filter", "all"])]
    rare: bool,
    /// Arguments for the test programs, such as --list
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guest runs this machine's binaries on x86-64");
    setup::compiler()?;
    setup::packages(&[setup::SYSTEM_TOOLS, TOOLS].concat())?;
    let kernel = Kernel::fetch(options.kernel)?;
    let mut qemu = qemu::command(if options.all { "8h" } else { "1h" })?;
    build::debug()?;
    released::build()?;
    let script = script(options, &kernel, &test_programs()?);

    let scratch = tempfile::tempdir()?;
    let (initramfs, status) =
        (initramfs(scratch.path(), &kernel, &script)?, scratch.path().join("status"));
    step(format_args!("Booting Linux {}", kernel.release));
    // A newer model makes the guest choose instructions that are slow to emulate.
    qemu.args(["-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "2G"])
        .args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"])
        .args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"])
        .args(["-serial", "stdio", "-serial", &format!("file:{}", status.display())])
        .args(["-append", "console=ttyS0 quiet oops=panic panic=-1 mitigations=off cryptomgr.notests no_timer_check"])
        .args([Path::new("-kernel"), &kernel.image(), Path::new("-initrd"), &initramfs])
        .stdin(Stdio::null())
        .run()?;
    match fs::read_to_string(status)?.trim() {
        "0" => Ok(()),
        "" => bail!("the guest stopped before its tests had ended"),
        _ => bail!("tests failed on Linux {}", kernel.release),
    }
}

/// Builds the tests, and returns those that use the kernel.
fn test_programs() -> Result<Vec<PathBuf>> {
    step("Building the tests");
    let messages = cargo()
        .args(["test", "--workspace", "--no-run", "--message-format=json-render-diagnostics"])
        .args(["--test", "*"])
        .read()?;
    let artifacts = messages.lines().filter_map(|line| line.parse::<Value>().ok());
    let tests = artifacts.filter(|artifact| {
        matches!(artifact["target"]["name"].as_str(), Some("handoff" | "packets" | "scenarios"))
    });
    let mut programs =
        Vec::from_iter(tests.filter_map(|test| Some(PathBuf::from(test["executable"].as_str()?))));
    ensure!(!programs.is_empty(), "cargo named no test programs");
    programs.sort();
    Ok(programs)
}

fn quoted(word: impl AsRef<std::ffi::OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

/// What the guest runs once its root is mounted.
fn script(options: &Options, kernel: &Kernel, programs: &[PathBuf]) -> String {
    let mut variables = Vec::from_iter(
        std::env::vars_os()
            .filter(|(name, _)| name.to_string_lossy().starts_with("SLUICE_") || name == "PATH"),
    );
    let mut set = |name: &str, value: &dyn AsRef<std::ffi::OsStr>| {
        variables.push((name.into(), value.into()))
    };
    set("KERNEL", &kernel.directory);
    set("WORKSPACE", &root());
    set("SLUICE_CACHE", &tools::cache());
    set("SLUICE_TEST_STORE", &"files");
    set("SLUICE_TEST_SLOWDOWN", &SLOWDOWN.to_string());
    let mut arguments = Vec::from_iter(options.filter.iter().chain(&options.arguments).map(quoted));
    if !options.all && options.filter.is_none() {
        set("SLUICE_TEST_KERNEL_SET", &if options.rare { "rare" } else { "default" });
        // These fill large tables, which takes minutes under emulation.
        arguments.push("--skip 28_000_flows --skip million_flows".into());
    }
    let arguments = arguments.join(" ");
    let exports = variables
        .iter()
        .map(|(name, value)| format!("export {}={}\n", name.display(), quoted(value)));
    let runs =
        programs.iter().map(|program| format!("    {} {arguments} || status=1\n", quoted(program)));
    format!(
        "{}tests() {{\n{}}}\n{}",
        String::from_iter(exports),
        String::from_iter(runs),
        include_str!("guest.sh")
    )
}

fn initramfs(scratch: &Path, kernel: &Kernel, script: &str) -> Result<PathBuf> {
    let (tree, archive) = (scratch.join("tree"), scratch.join("initramfs"));
    fs::create_dir_all(tree.join("modules"))?;
    let busybox = tools::find("busybox").context("busybox is missing")?;
    let is_dynamic = Command::new("ldd").arg(&busybox).output()?.status.success();
    ensure!(!is_dynamic, "{} is linked dynamically; install busybox-static", busybox.display());
    fs::copy(&busybox, tree.join("busybox"))?;
    for (position, module) in
        kernel.modules(&["virtio_pci", "9pnet_virtio", "9p"])?.iter().enumerate()
    {
        // With --force, xz copies a module that is not compressed.
        Command::new("xz")
            .args(["--decompress", "--stdout", "--force"])
            .arg(module)
            .finish(fs::File::create(tree.join(format!("modules/{position:02}.ko")))?.into())?;
    }
    fs::write(tree.join("guest.sh"), script)?;
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
    Command::new("sh")
        .current_dir(tree)
        .args(["-c", "find . | ./busybox cpio -o -H newc"])
        .finish(fs::File::create(&archive)?.into())?;
    Ok(archive)
}
