//! Where distributions keep the kubelet's kubeconfig, which says how this node reaches the API server.

use std::{
    fs::File,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use nix::{
    errno::Errno,
    fcntl::{OFlag, OpenHow, ResolveFlag, openat2},
};

const KUBECONFIGS: [&str; 9] = [
    // k0s with node-local balancing, and on a controller. Its usual file is there too, but is not in use.
    "run/k0s/nllb/kubeconfig.yaml",
    "run/k0s/kubelet-direct.conf",
    "var/lib/k0s/kubelet.conf",
    // kubeadm and kind
    "etc/kubernetes/kubelet.conf",
    "var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    // Talos
    "etc/kubernetes/kubeconfig-kubelet",
    // Bottlerocket
    "etc/kubernetes/kubelet/kubeconfig",
    // Amazon Linux
    "var/lib/kubelet/kubeconfig",
];

/// Calls `read` on the first that exists under the node's root directory. Returns its path too.
pub(super) fn read_kubeconfig<T>(
    root: &Path,
    read: impl Fn(&Path) -> Result<T>,
) -> Result<(T, PathBuf)> {
    let directory = File::open(root)?;
    // An absolute symbolic link means the node's root, and not the container's.
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT);
    for path in KUBECONFIGS {
        let file = match openat2(&directory, path, how) {
            Err(Errno::ENOENT | Errno::ENOTDIR) => continue,
            file => file.context(path)?,
        };
        let content = read(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()).context(path)?;
        return Ok((content, root.join(path)));
    }
    bail!("no kubelet's kubeconfig is in any of the usual places")
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;
    use crate::config::{ApiAccess, ObjectSource, Settings};

    /// The names and the user that each kind of file has.
    const KUBEADM: [&str; 3] =
        ["kubernetes", "system:node:n1@kubernetes", "{client-key: /var/lib/kubelet/pki/key.pem}"];
    const BOOTSTRAPPED: [&str; 3] =
        ["default-cluster", "default-context", "{client-key: /var/lib/kubelet/pki/key.pem}"];
    const RANCHER: [&str; 3] =
        ["local", "Default", "{client-key: /var/lib/rancher/client-kubelet.key}"];
    const EKS: [&str; 3] =
        ["kubernetes", "kubelet", "{exec: {command: aws, args: [eks, get-token]}}"];

    fn write(root: &Path, path: &str, [cluster, context, user]: [&str; 3], server: &str) {
        let text = format!(
            "---\nclusters:\n- cluster:\n    server: \"{server}\"\n  name: {cluster}\n\
             contexts:\n- context: {{cluster: {cluster}, user: u}}\n  name: {context}\n\
             current-context: {context}\nusers:\n- name: u\n  user: {user}\n"
        );
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), text).unwrap();
    }

    fn source(root: &Path, flags: &[&str]) -> Result<ObjectSource> {
        let flags = [&["--host-root", root.to_str().unwrap()], flags].concat();
        Ok(Settings::from_flags(&flags)?.source)
    }

    fn only(server: &str) -> ObjectSource {
        ObjectSource::Api(ApiAccess { kubeconfig: None, servers: vec![server.into()] })
    }

    #[test]
    fn each_distributions_layout_gives_its_server() {
        for (path, kind, server) in [
            ("etc/kubernetes/kubelet.conf", KUBEADM, "https://192.0.2.1:6443"),
            ("etc/kubernetes/kubelet.conf", BOOTSTRAPPED, "https://kind-control-plane:6443"),
            ("var/lib/rancher/k3s/agent/kubelet.kubeconfig", RANCHER, "https://127.0.0.1:6444"),
            ("var/lib/rancher/rke2/agent/kubelet.kubeconfig", RANCHER, "https://127.0.0.1:6443"),
            ("var/lib/k0s/kubelet.conf", BOOTSTRAPPED, "https://192.0.2.2:6443"),
            ("etc/kubernetes/kubeconfig-kubelet", BOOTSTRAPPED, "https://127.0.0.1:7445"),
            ("var/lib/kubelet/kubeconfig", EKS, "https://al.eks.example"),
            ("etc/kubernetes/kubelet/kubeconfig", EKS, "https://bottlerocket.eks.example"),
        ] {
            let root = tempfile::tempdir().unwrap();
            write(root.path(), path, kind, server);
            assert_eq!(source(root.path(), &[]).unwrap(), only(server), "{path}");
        }
    }

    #[test]
    fn k0ss_local_balancer_comes_before_the_address_that_it_joined_by() {
        for path in ["run/k0s/nllb/kubeconfig.yaml", "run/k0s/kubelet-direct.conf"] {
            let root = tempfile::tempdir().unwrap();
            write(root.path(), "var/lib/k0s/kubelet.conf", BOOTSTRAPPED, "https://192.0.2.2:6443");
            write(root.path(), path, BOOTSTRAPPED, "https://[::1]:7443");
            assert_eq!(source(root.path(), &[]).unwrap(), only("https://[::1]:7443"));
        }
    }

    #[test]
    fn a_link_to_another_disk_stays_under_the_root() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "mnt/data/lib/kubelet/kubeconfig", EKS, "https://eks.example");
        symlink("/mnt/data", root.path().join("var")).unwrap();
        assert_eq!(source(root.path(), &[]).unwrap(), only("https://eks.example"));
    }

    #[test]
    fn an_empty_kubeconfig_flag_overrides_the_one_in_ekss_config() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "var/lib/kubelet/kubeconfig", EKS, "https://eks.example");
        let config = root.path().join("config");
        fs::write(&config, include_str!("testdata/eks.yaml")).unwrap();
        let flags = ["--config", config.to_str().unwrap(), "--kubeconfig="];
        assert_eq!(source(root.path(), &flags).unwrap(), only("https://eks.example"));
    }

    #[test]
    fn an_unknown_layout_needs_only_the_address() {
        let root = tempfile::tempdir().unwrap();
        let error = format!("{:#}", source(root.path(), &[]).unwrap_err());
        assert!(error.contains("give --api-server: --host-root /"), "{error}");
        assert_eq!(source(root.path(), &["--api-server=a:1"]).unwrap(), only("https://a:1"));
    }
}
