//! The programs that a guest of another architecture has in place of this machine's.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::debian::{self, Apt};
use crate::arch::Arch;
use crate::setup::SYSTEM_TOOLS;
use crate::shell::Run;

const BASICS: [&str; 9] =
    ["busybox-static", "coreutils", "dash", "findutils", "grep", "kmod", "mount", "procps", "sed"];

/// Returns a directory that holds the guest's `usr`.
pub fn fetch(arch: Arch) -> Result<PathBuf> {
    let download = |apt: &Apt| {
        apt.command("apt-get")
            .args(["install", "--download-only", "--yes", "--no-install-recommends"])
            .args(BASICS)
            .args(SYSTEM_TOOLS.iter().map(|(_, package)| package).filter(|&&it| it != "git"))
            .run()
    };
    // Installing the package would have made these.
    let choose_iptables = |tree: &Path| {
        for family in ["iptables", "ip6tables"] {
            for suffix in ["", "-save", "-restore"] {
                symlink("xtables-nft-multi", tree.join(format!("usr/sbin/{family}{suffix}")))?;
            }
        }
        Ok(())
    };
    debian::cached("userland", "bookworm", arch, download, choose_iptables)
}
