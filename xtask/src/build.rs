//! `cargo xtask build`.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::setup;
use crate::shell::{Run, cargo, root, step, target_dir};

/// Builds the static binary that is shipped and measured, and returns its path.
pub fn release() -> Result<PathBuf> {
    let (built, binary) = (release_for(Arch::HOST)?, target_dir().join("release/sluice"));
    // A running copy cannot be written over.
    let _ = fs::remove_file(&binary);
    fs::copy(built, &binary).with_context(|| format!("writing {}", binary.display()))?;
    Ok(binary)
}

/// The same for any architecture. The binary stays where cargo puts it.
pub fn release_for(arch: Arch) -> Result<PathBuf> {
    setup::compiler()?;
    step(format_args!("Building the static binary for {}", arch.name()));
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo"))).context("set CARGO_HOME")?;
    let sysroot = Command::new("rustc").current_dir(root()).arg("--print=sysroot").read()?;
    let mut flags = vec!["-Ctarget-feature=+crt-static".to_owned()];
    // Panic messages hold source paths, and the binary must not depend on where it was built.
    for (path, name) in [(root(), "sluice"), (&home, "cargo"), (sysroot.as_ref(), "rust")] {
        flags.push(format!("--remap-path-prefix={}=/{name}", path.display()));
    }
    // Naming the target keeps the flags from procedural macros, which cannot be static.
    target(arch, cargo().args(["build", "--locked", "--release", "--package", "sluice"]))?
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .run()?;
    Ok(target_dir().join(arch.triple()).join("release/sluice"))
}

/// Builds the agent that the test cluster runs. Naming the whole workspace gives its
/// dependencies the features that they have in the tests, so they are compiled once.
pub fn debug() -> Result<()> {
    step("Building the agent");
    cargo().args(["build", "--workspace", "--bin", "sluice"]).run()
}

/// Has this command of cargo build for the architecture, and installs a cross compiler if that takes one.
pub fn target(arch: Arch, cargo: &mut Command) -> Result<&mut Command> {
    let triple = arch.triple();
    if arch != Arch::HOST {
        let gcc = format!("{}-linux-gnu-gcc", arch.cpu());
        setup::packages(&[(&gcc, &format!("crossbuild-essential-{}", arch.name()))])?;
        // The eBPF programs need Rust's sources anyway, so `std` is built from them too.
        cargo.env("RUSTC_BOOTSTRAP", "1").arg("-Zbuild-std");
        cargo.arg(format!("--config=target.{triple}.linker={gcc:?}"));
    }
    Ok(cargo.args(["--target", &triple]))
}
