//! The agent's own process: its limits, its allocator, and its restart.

use std::{convert::Infallible, env, io, os::unix::process::CommandExt, process::Command};

use nix::sys::{
    prctl,
    resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit},
};

use crate::http::inherited;

/// Each hook and each healthCheckNodePort takes descriptors, and systemd's soft limit is 1,024.
pub fn allow_many_files() {
    let _ = getrlimit(RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(RLIMIT_NOFILE, most, most));
}

/// Call it before any other thread starts.
pub fn prepare() {
    // After a restart in place it would be "exe".
    let _ = prctl::set_name(c"sluice");
    inherited::adopt();
    #[cfg(target_env = "gnu")]
    return_freed_memory();
}

/// The running program, even if an upgrade has replaced its file.
pub fn this_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(env::args_os().next().unwrap_or_default());
    command
}

/// Starts the agent again with the same process id, and with its ports open throughout.
pub fn restart_in_place() -> io::Result<Infallible> {
    let mut command = this_program();
    let _listeners = inherited::pass_to(command.args(env::args_os().skip(1)))?;
    Err(command.exec())
}

/// By default glibc keeps a heap for each thread, and each table that has grown leaves a hole in one.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "a call into libc")]
fn return_freed_memory() {
    // SAFETY: it takes no pointers, and no other thread is allocating.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}
