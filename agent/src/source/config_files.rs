//! Follows the two configuration files while the agent runs.

use std::{path::Path, time::Duration};

use anyhow::Result;
use tokio::sync::{mpsc, watch};

use super::follow::Follower;
use crate::{
    config::{
        RunArgs, Settings,
        masquerade::{self, MasqueradeFile},
    },
    telemetry::report::Reporter,
};

/// How long a configuration file must stay unchanged before it is read.
const CONFIG_SETTLE: Duration = Duration::from_millis(400);

/// Gives the settings anew after each valid change of `--config`. The channel never closes.
pub fn follow_config(
    args: RunArgs,
    settings: &Settings,
    reporter: Reporter,
    check: fn(&Settings) -> Result<()>,
) -> mpsc::Receiver<Settings> {
    let (sender, receiver) = mpsc::channel(1);
    let follower = settings.config.as_ref().map(|path| Follower::new(path, CONFIG_SETTLE));
    let read = move |path: &Path| {
        // An optional file goes when kube-proxy's ConfigMap is deleted, which is no wish for other settings.
        path.exists().then(|| Settings::resolve(args.clone())).transpose()
    };
    tokio::spawn(async move {
        let Some(mut follower) = follower else { return sender.closed().await };
        loop {
            let read = follower.next(read.clone()).await;
            let problem = match read.and_then(|new| new.iter().try_for_each(check).map(|()| new)) {
                Ok(Some(new)) => sender.send(new).await.ok().and(None),
                Ok(None) => {
                    tracing::warn!(
                        "the file of --config is gone; keeping its settings until the agent restarts"
                    );
                    None
                }
                Err(error) => Some(format!(
                    "{error:#}; correct the file, and until then the old settings stay"
                )),
            };
            let problem = problem.map(|message| reporter.node_problem("InvalidConfig", message));
            reporter.set_standing("--config", problem);
        }
    });
    receiver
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
