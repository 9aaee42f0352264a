//! The machine's QEMU, or else Debian's, unpacked into the tool cache.
//!
//! It is not installed, because its packages conflict with other versions of QEMU's tools.

use std::fs;
use std::process::Command;

use anyhow::Result;
use sluice_tests::tools;

use crate::arch::Arch;
use crate::setup;
use crate::shell::{Run, as_root, step};

/// Fetches the emulator and whichever of its libraries the machine lacks.
const UNPACK: &str = r#"
mkdir partial
apt-get install --download-only --yes --no-install-recommends -oDir::Cache::Archives="$PWD" \
    -oDebug::NoLocking=true -oAPT::Sandbox::User=root "$1"
for deb in *.deb; do dpkg-deb --extract "$deb" tree; done"#;

/// The emulator, which is stopped after `limit`, as `timeout` spells it.
pub fn command(arch: Arch, limit: &str) -> Result<Command> {
    let program = format!("qemu-system-{}", arch.cpu());
    let package = match arch {
        Arch::Amd64 => "qemu-system-x86",
        Arch::Arm64 => "qemu-system-arm",
    };
    let mut command = Command::new("timeout");
    command.args(["--foreground", limit]);
    if let Some(program) = tools::find(&program) {
        command.arg(program);
        return Ok(command);
    }

    let _lock = setup::lock_cache()?;
    let tree = tools::cache().join(package);
    if !tree.exists() {
        step(format_args!("Unpacking QEMU in {}", tree.display()));
        let draft = tempfile::tempdir_in(tools::cache())?;
        as_root("apt-get").arg("update").run()?;
        Command::new("sh").current_dir(&draft).args(["-ec", UNPACK, "-", package]).run()?;
        fs::rename(draft.path().join("tree"), &tree)?;
    }
    let libraries =
        ["usr/lib", "lib"].map(|lib| tree.join(format!("{lib}/{}-linux-gnu", Arch::HOST.cpu())));
    command.env("LD_LIBRARY_PATH", std::env::join_paths(&libraries)?);
    command.env("QEMU_MODULE_DIR", libraries[0].join("qemu"));
    command.arg(tree.join("usr/bin").join(program));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(tree.join(firmware));
    }
    Ok(command)
}
