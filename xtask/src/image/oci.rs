//! An OCI archive of one static program. Nothing in it depends on the time, the user or the directory.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use crate::arch::Arch;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

pub struct Image<'a> {
    /// With its tag.
    pub name: &'a str,
    /// The binary's name in `/usr/bin`.
    pub program: &'a str,
    pub binaries: &'a [(Arch, Vec<u8>)],
    pub args: &'a [&'a str],
}

/// Paths and contents, in order. A directory's path ends in a slash.
type Files = Vec<(String, Vec<u8>)>;

impl Image<'_> {
    /// The archive, and the digest of its manifest or, for several architectures, of their index.
    pub fn archive(&self) -> io::Result<(Vec<u8>, String)> {
        let (mut files, mut manifests) = (directories(["blobs/", "blobs/sha256/"]), Vec::new());
        for (arch, binary) in self.binaries {
            manifests.push(self.add_manifest(&mut files, *arch, binary)?);
        }
        let index =
            |manifests| json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests});
        let mut image = match &manifests[..] {
            [only] => only.clone(),
            _ => blob(&mut files, INDEX, bytes(&index(manifests))),
        };
        let digest = image["digest"].as_str().unwrap_or_default().to_owned();
        image["annotations"] = json!({
            "io.containerd.image.name": self.name,
            "org.opencontainers.image.ref.name": self.name,
        });
        files.push(("index.json".into(), bytes(&index(vec![image]))));
        files.push(("oci-layout".into(), bytes(&json!({"imageLayoutVersion": "1.0.0"}))));
        Ok((tar(&files, 0o644)?, digest))
    }

    /// Adds one architecture's blobs, and returns its manifest's descriptor.
    fn add_manifest(&self, files: &mut Files, arch: Arch, binary: &[u8]) -> io::Result<Value> {
        let path = format!("usr/bin/{}", self.program);
        let mut root = directories(["usr/", "usr/bin/"]);
        root.push((path.clone(), binary.to_vec()));
        let layer = tar(&root, 0o755)?;
        let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
        gzip.write_all(&layer)?;
        let config = json!({
            "architecture": arch.name(),
            "os": "linux",
            "config": {"Entrypoint": [format!("/{path}")], "Cmd": self.args, "Env": ["PATH=/usr/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
        });
        let config = blob(files, "application/vnd.oci.image.config.v1+json", bytes(&config));
        let layer = blob(files, "application/vnd.oci.image.layer.v1.tar+gzip", gzip.finish()?);
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]});
        let mut descriptor = blob(files, MANIFEST, bytes(&manifest));
        descriptor["platform"] = json!({"architecture": arch.name(), "os": "linux"});
        Ok(descriptor)
    }
}

fn directories(paths: [&str; 2]) -> Files {
    paths.map(|path| (path.into(), Vec::new())).into()
}

/// Adds a blob and returns its descriptor.
fn blob(files: &mut Files, media_type: &str, content: Vec<u8>) -> Value {
    let (sum, size) = (sha256(&content), content.len());
    files.push((format!("blobs/sha256/{sum}"), content));
    json!({"mediaType": media_type, "digest": format!("sha256:{sum}"), "size": size})
}

fn bytes(value: &Value) -> Vec<u8> {
    value.to_string().into()
}

fn sha256(content: &[u8]) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn tar(files: &Files, file_mode: u32) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let is_directory = path.ends_with('/');
        let mut header = Header::new_ustar();
        header.set_entry_type(if is_directory { EntryType::Directory } else { EntryType::Regular });
        header.set_mode(if is_directory { 0o755 } else { file_mode });
        header.set_size(content.len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        archive.append_data(&mut header, path, content.as_slice())?;
    }
    archive.into_inner()
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn archive(binaries: &[(Arch, Vec<u8>)]) -> io::Result<(Vec<u8>, String)> {
        Image { name: "a:1", program: "a", binaries, args: &[] }.archive()
    }

    #[test]
    fn an_index_leads_to_each_architectures_own_image() {
        let binaries = [(Arch::Amd64, b"one".to_vec()), (Arch::Arm64, b"two".to_vec())];
        let (both, digest) = archive(&binaries).unwrap();
        let path = format!("blobs/{}", digest.replace(':', "/"));
        let mut both = tar::Archive::new(both.as_slice());
        let index =
            both.entries().unwrap().flatten().find(|it| *it.path_bytes() == *path.as_bytes());
        let index: Value = serde_json::from_reader(index.unwrap()).unwrap();
        for (position, name) in ["amd64", "arm64"].into_iter().enumerate() {
            let manifest = &index["manifests"][position];
            assert_eq!(manifest["platform"]["architecture"], name);
            assert_eq!(manifest["digest"], archive(&binaries[position..=position]).unwrap().1);
        }
    }

    #[test]
    fn the_digest_follows_the_binary_and_nothing_is_dated() {
        let build = |binary: &[u8]| archive(&[(Arch::HOST, binary.into())]);
        let (archive, digest) = build(b"one").unwrap();
        assert_eq!(build(b"one").unwrap(), (archive.clone(), digest.clone()));
        assert_ne!(build(b"two").unwrap().1, digest);

        let mut layers = 0;
        for entry in tar::Archive::new(archive.as_slice()).entries().unwrap() {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            assert_eq!(entry.header().mtime().unwrap(), 0);
            entry.read_to_end(&mut content).unwrap();
            if let Some(gzip) = flate2::read::GzDecoder::new(content.as_slice()).header() {
                assert_eq!(gzip.mtime(), 0);
                layers += 1;
            }
        }
        assert_eq!(layers, 1);
    }
}
