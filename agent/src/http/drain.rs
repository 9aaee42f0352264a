//! Lets the requests in progress finish before a restart in place, since `exec` closes their connections.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    sync::{OwnedRwLockReadGuard, RwLock, RwLockWriteGuard},
    time::timeout,
};

/// Every accepted connection holds this lock for reading, and a restart takes it for writing.
#[derive(Clone, Default)]
pub struct Drain(Arc<RwLock<()>>);

pub(super) type InProgress = OwnedRwLockReadGuard<()>;

impl Drain {
    /// Waits at most `limit` for the open connections. New ones stay in the backlog while the result lives.
    pub async fn wait(&self, limit: Duration) -> Option<RwLockWriteGuard<'_, ()>> {
        timeout(limit, self.0.write()).await.ok()
    }

    /// Polls `accept`, except during a drain.
    pub(super) async fn admit<T>(
        &self,
        mut accept: impl FnMut(&mut Context) -> Poll<T>,
    ) -> (T, InProgress) {
        loop {
            // A listener that only waits must not hold the lock.
            let admitted = poll_fn(|context| match self.0.clone().try_read_owned() {
                Ok(in_progress) => accept(context).map(|accepted| Some((accepted, in_progress))),
                Err(_) => Poll::Ready(None),
            });
            match admitted.await {
                Some(admitted) => return admitted,
                None => drop(self.0.read().await),
            }
        }
    }
}
