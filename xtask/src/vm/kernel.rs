//! Debian's kernels.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sluice_tests::tools;

use super::debian::{self, Apt};
use crate::arch::Arch;
use crate::shell::Run;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Series {
    #[value(name = "6.1")]
    Bookworm,
    /// With PREEMPT_RT, under which a program can be preempted in mid-packet
    #[value(name = "6.1-rt")]
    BookwormRealTime,
    #[value(name = "6.12")]
    Trixie,
}

impl Series {
    /// The release of Debian that ships it.
    fn suite(self) -> &'static str {
        match self {
            Self::Bookworm | Self::BookwormRealTime => "bookworm",
            Self::Trixie => "trixie",
        }
    }

    /// What the names of its package and of its directory in the cache have in addition.
    fn flavour(self) -> &'static str {
        match self {
            Self::BookwormRealTime => "-rt",
            Self::Bookworm | Self::Trixie => "",
        }
    }
}

pub struct Kernel {
    /// Holds `boot` and `lib/modules`.
    pub directory: PathBuf,
    /// As `uname -r` prints it.
    pub release: String,
}

impl Kernel {
    pub fn fetch(series: Series, arch: Arch) -> Result<Self> {
        let (suite, flavour) = (series.suite(), series.flavour());
        let download = |apt: &Apt| {
            let metapackage = format!("linux-image{flavour}-{}", arch.name());
            let depends = apt.command("apt-cache").args(["depends", &metapackage]).read()?;
            let package =
                depends.split_whitespace().skip(1).find(|it| it.starts_with("linux-image-"));
            let package = package.with_context(|| format!("{suite} has no kernel"))?;
            apt.command("apt-get").args(["download", package]).run()
        };
        let index_modules = |tree: &Path| {
            tools::command("depmod").arg("--basedir").arg(tree).arg(release_in(tree)?).run()
        };
        let name = format!("linux-{suite}{flavour}");
        let directory = debian::cached(&name, suite, arch, download, index_modules)?;
        Ok(Self { release: release_in(&directory)?, directory })
    }

    pub fn image(&self) -> PathBuf {
        self.directory.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// The files of these modules and of those that they need, in the order of loading.
    pub fn modules(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let listing = tools::command("modprobe")
            .args([
                "--config=/dev/null",
                "--show-depends",
                "--set-version",
                &self.release,
                "--dirname",
            ])
            .arg(&self.directory)
            .arg("--all")
            .args(names)
            .read()?;
        let mut files = Vec::new();
        for file in listing
            .lines()
            .filter_map(|line| line.trim().strip_prefix("insmod "))
            .map(PathBuf::from)
        {
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

fn release_in(tree: &Path) -> Result<String> {
    let entry =
        fs::read_dir(tree.join("lib/modules")).ok().and_then(|mut entries| entries.next()?.ok());
    let entry = entry
        .with_context(|| format!("{} holds no kernel; remove it and try again", tree.display()))?;
    Ok(entry.file_name().to_string_lossy().into_owned())
}
