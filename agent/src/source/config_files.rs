//! Follows the two configuration files while the agent runs.

use std::{path::Path, time::Duration};

use anyhow::Result;
use tokio::sync::watch;

use super::follow::Follower;
use crate::{
    config::{
        Settings, kube_proxy,
        masquerade::{self, MasqueradeFile},
        yaml::{self, CONFIG_MIB},
    },
    telemetry::report::Reporter,
};

/// How long a configuration file must stay unchanged before it is read.
const CONFIG_SETTLE: Duration = Duration::from_millis(400);

/// Resolves when the `--config` file changes to other valid content. The agent then exits, as
/// kube-proxy does, and is restarted with the new settings.
pub fn config_changed(path: &Path) -> impl Future<Output = ()> + use<> {
    let mut follower = Follower::new(path, CONFIG_SETTLE);
    let original = yaml::read(path, CONFIG_MIB).ok().flatten();
    let name = path.display().to_string();
    async move {
        loop {
            match follower.next(kube_proxy::read_valid).await {
                Ok(text) if original.as_ref() != Some(&text) => return,
                Ok(_) => {}
                Err(error) => {
                    tracing::error!("--config {name}: {error:#}; keeping the old settings")
                }
            }
        }
    }
}

/// Follows the last good file. A missing one means ip-masq-agent's defaults.
///
/// The value is `None` without `--masquerade-config`, and while the file has never been good. The
/// channel never closes.
pub fn follow_masquerade_file(
    settings: &Settings,
    reporter: Reporter,
) -> watch::Receiver<Option<MasqueradeFile>> {
    let (sender, mut receiver) = watch::channel(None);
    let Some(path) = settings.masquerade_config.clone() else {
        tokio::spawn(async move { sender.closed().await });
        return receiver;
    };
    let flags = settings.masquerade_flags();
    let mut follower = Follower::new(&path, CONFIG_SETTLE);
    let first = masquerade::load(&path, flags);
    let publish = move |loaded: Result<MasqueradeFile>| {
        let problem = loaded.as_ref().err().map(|error| {
            let message = format!(
                "{}: {error:#}; correct the file, and until then masquerading stays as it was",
                path.display()
            );
            reporter.node_problem("InvalidMasqueradeConfig", message)
        });
        reporter.set_standing("masquerade file", problem);
        if let Ok(file) = loaded {
            tracing::info!(cidrs = file.non_masquerade.len(), "read {}", path.display());
            let file = Some(file);
            if *sender.borrow() != file {
                sender.send_replace(file);
            }
        }
    };
    publish(first);
    receiver.mark_unchanged();
    tokio::spawn(async move {
        loop {
            publish(follower.next(move |path| masquerade::load(path, flags)).await);
        }
    });
    receiver
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tokio::time::timeout;

    use super::*;

    const KUBEADM: &str = include_str!("../config/testdata/kubeadm.yaml");
    const EKS: &str = include_str!("../config/testdata/eks.yaml");

    #[tokio::test]
    async fn only_a_valid_change_counts() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, KUBEADM).unwrap();
        let mut change = std::pin::pin!(config_changed(file.path()));
        for no_change in [KUBEADM, "clusterCIDR: nonsense"] {
            fs::write(&file, no_change).unwrap();
            assert!(timeout(CONFIG_SETTLE * 2, &mut change).await.is_err());
        }
        fs::write(&file, EKS).unwrap();
        timeout(Duration::from_secs(20), change).await.unwrap();
    }
}
