//! How a backend is chosen: Maglev's tables, and what the node knows of each backend's load and health.

use bytemuck::{Pod, Zeroable};

use super::{SetId, Tick, Ticks};

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct MaglevKey {
    pub set: SetId,
    pub page: u64,
}

/// A stretch of a Maglev table. Each entry is a slot of the set.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct MaglevPage(pub [u16; MaglevPage::LEN]);

impl MaglevPage {
    /// With the kernel's own overhead, this fills a 4 KiB allocation.
    pub const LEN: usize = 2000;
    /// A prime. All nodes must agree on it, so it can never change.
    pub const TABLE_LEN: u32 = 15_991;
}

/// A keyed hash of a Service port and one of its backends. Unlike the two, it fits the programs' stack.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct LoadKey(pub u64);

/// What this node has seen of one backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Load {
    pub open: i64,
    /// Handshakes that began since one was last answered.
    pub attempts: i64,
    /// Those of them that failed.
    pub failures: i64,
    /// When the last attempt that it takes to eject the backend began.
    pub last_chance: Tick,
    pub ejected_until: Tick,
    /// Its place among its port's [`Ejections`].
    pub place: u64,
}

impl Load {
    pub const FAILURES_IN_A_ROW: i64 = 5;
    /// A handshake that has had no answer for this long has failed.
    pub const PATIENCE: Ticks = Ticks::seconds(1);
    pub const EJECTION: Ticks = Ticks::seconds(10);

    #[inline(always)]
    pub fn is_failing(&self, now: Tick) -> bool {
        self.failures >= Self::FAILURES_IN_A_ROW
            || (self.attempts >= Self::FAILURES_IN_A_ROW
                && now.since(self.last_chance) >= Self::PATIENCE)
    }

    /// Whether it is left out of a set of `len` backends. A set that has shrunk gets some back early.
    #[inline(always)]
    pub fn is_ejected(&self, len: u32, now: Tick) -> bool {
        self.ejected_until.since(now).0 != 0 && self.place < u64::from(len / 2)
    }
}

/// The [`Tick`] until which each place is taken. A set may use only half as many places as it has backends, so at most
/// half of them are ever ejected.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Ejections(pub [u64; 64]);
