//! Polling with a deadline, and giving up.

use std::fmt::Display;
use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take to come true. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Polls until `check` succeeds, and panics with its last error if it never does.
#[track_caller]
pub fn eventually<T>(what: impl Display, check: impl FnMut() -> anyhow::Result<T>) -> T {
    eventually_within(PATIENCE, what, check)
}

#[track_caller]
pub fn eventually_within<T>(
    limit: Duration,
    what: impl Display,
    check: impl FnMut() -> anyhow::Result<T>,
) -> T {
    poll(limit, check).must(format_args!("waited {limit:?} until {what}"))
}

/// A deadline, times `SLUICE_TEST_SLOWDOWN`: under emulation everything takes longer.
pub(crate) fn stretched(limit: Duration) -> Duration {
    limit * std::env::var("SLUICE_TEST_SLOWDOWN").ok().and_then(|n| n.parse().ok()).unwrap_or(1)
}

pub(crate) fn poll<T, E>(limit: Duration, mut check: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    let (start, limit) = (Instant::now(), stretched(limit));
    loop {
        match check() {
            Err(_) if start.elapsed() < limit => {
                let pause = start.elapsed() / 8;
                sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(100)));
            }
            outcome => return outcome,
        }
    }
}

/// A child that another scenario is starting holds a copy of every socket, so a closed one's port stays taken for a moment.
pub fn bind_patiently<T>(mut bind: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let unless_taken = || match bind() {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(error),
        outcome => Ok(outcome),
    };
    poll(PATIENCE / 4, unless_taken)?
}

/// Like `expect`, but with a formatted context and the error's `Display` form.
pub trait Must<T> {
    fn must(self, context: impl Display) -> T;
}

impl<T, E: Display> Must<T> for Result<T, E> {
    #[track_caller]
    fn must(self, context: impl Display) -> T {
        match self {
            Ok(value) => value,
            Err(error) => panic!("{context}: {error:#}"),
        }
    }
}
