//! Packages of any Debian release and architecture, unpacked into the tool cache and never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sluice_tests::tools;

use crate::arch::Arch;
use crate::setup;
use crate::shell::{Run, as_root, step};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The packages' files go in `tree`, with a merged `/usr`.
const UNPACK: &str = r#"
mkdir -p tree/usr/lib tree/usr/bin tree/usr/sbin
ln -s usr/lib usr/bin usr/sbin tree
for deb in *.deb; do
    dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C tree
done"#;

/// apt with sources and lists of its own, so that the machine's release and architecture do not matter.
pub struct Apt<'a> {
    directory: &'a Path,
    arch: Arch,
}

impl Apt<'_> {
    pub fn command(&self, program: &str) -> Command {
        let (mut apt, here, arch) =
            (Command::new(program), self.directory.display(), self.arch.name());
        apt.current_dir(self.directory).args([
            format!("-oAPT::Architecture={arch}"),
            format!("-oAPT::Architectures={arch}"),
            format!("-oDir::Etc::SourceList={here}/sources.list"),
            format!("-oDir::Etc::SourceParts={here}/none"),
            format!("-oDir::State::Lists={here}/lists"),
            format!("-oDir::Cache={here}"),
            format!("-oDir::Cache::Archives={here}"),
        ]);
        apt.args([
            "-oDir::State::Status=/dev/null",
            "-oAPT::Sandbox::User=root",
            "-oAcquire::Languages=none",
            "-oAcquire::Retries=3",
            "-oDebug::NoLocking=true",
        ]);
        apt
    }
}

/// The cache's directory `name`. If it is missing, it is made of what `download` fetches, and given to `finish`.
pub fn cached(
    name: &str,
    suite: &str,
    arch: Arch,
    download: impl FnOnce(&Apt) -> Result<()>,
    finish: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let _lock = setup::lock_cache()?;
    let cached = tools::cache().join(format!("{name}-{}", arch.name()));
    if cached.exists() {
        return Ok(cached);
    }
    step(format_args!("Unpacking packages of Debian {suite} in {}", cached.display()));
    // It is renamed into the cache, so that the cache never holds half of it.
    let draft = tempfile::tempdir_in(tools::cache())?;
    let directory = draft.path();
    let source = format!("deb [signed-by={KEYRING}] {} {suite} main\n", mirror()?);
    fs::write(directory.join("sources.list"), source)?;
    for partial in ["lists/partial", "partial"] {
        fs::create_dir_all(directory.join(partial))?;
    }
    let apt = Apt { directory, arch };
    apt.command("apt-get").args(["update", "--error-on=any"]).run()?;
    download(&apt)?;
    Command::new("sh").current_dir(directory).args(["-ec", UNPACK]).run()?;
    finish(&directory.join("tree"))?;
    fs::rename(directory.join("tree"), &cached)?;
    Ok(cached)
}

/// The Debian mirror that this machine uses.
fn mirror() -> Result<String> {
    let known = || -> Result<Option<String>> {
        let mirrors = Command::new("apt-get")
            .args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"])
            .read()?;
        Ok(mirrors.lines().next().map(Into::into))
    };
    ensure!(
        Path::new(KEYRING).exists(),
        "the kernels come from Debian's archive, so run this on Debian or in a container of it"
    );
    if known()?.is_none() {
        as_root("apt-get").arg("update").run()?;
    }
    known()?.context("apt has no Debian mirror among its sources, and the kernels come from one")
}
