//! The architectures that sluice is built for.

use std::process::Command;

use anyhow::Result;

use crate::setup;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// As Debian, Go and OCI spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As Rust, GCC and QEMU spell it.
    pub fn cpu(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.cpu())
    }

    /// Has this command of cargo build for the architecture, and installs a cross compiler if that takes one.
    pub fn target(self, cargo: &mut Command) -> Result<&mut Command> {
        let triple = self.triple();
        if self != Self::HOST {
            let gcc = format!("{}-linux-gnu-gcc", self.cpu());
            setup::packages(&[(&gcc, &format!("crossbuild-essential-{}", self.name()))])?;
            // The eBPF programs need Rust's sources anyway, so `std` is built from them too.
            cargo.env("RUSTC_BOOTSTRAP", "1").arg("-Zbuild-std");
            cargo.arg(format!("--config=target.{triple}.linker={gcc:?}"));
        }
        Ok(cargo.args(["--target", &triple]))
    }
}
