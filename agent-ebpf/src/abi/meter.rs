//! What the programs measure for `sluice top` and the per-Service metrics.

use bytemuck::{Pod, Zeroable};

use super::MemberKey;

/// Nanoseconds on `CLOCK_MONOTONIC` until which the programs measure, or zero. Each reader keeps extending it, so
/// measuring stops when the last one has gone.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct MeterLease(pub u64);

/// The traffic of one backend of one Service port. Connections that got no backend have a key with a zeroed one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Meter {
    pub opened: u64,
    /// Those of `opened` that were refused or dropped.
    pub failed: u64,
    /// Of payload, by [`Sender`](super::Sender).
    pub bytes: [u64; 2],
    pub handshakes: u64,
    pub handshake_nanoseconds: u64,
}

impl Meter {
    pub fn add(&mut self, other: &Self) {
        let [own, other] = [*self, *other].map(bytemuck::cast::<_, [u64; 6]>);
        *self =
            bytemuck::cast(core::array::from_fn::<_, 6, _>(|at| own[at].wrapping_add(other[at])));
    }

    /// `None` if a count has gone down.
    pub fn since(&self, earlier: &Self) -> Option<Self> {
        let [mut own, earlier] = [*self, *earlier].map(bytemuck::cast::<_, [u64; 6]>);
        for (own, earlier) in own.iter_mut().zip(earlier) {
            *own = own.checked_sub(earlier)?;
        }
        Some(bytemuck::cast(own))
    }
}

/// A TCP connection whose SYN has had no answer yet.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Handshake {
    pub meter: MemberKey,
    /// Nanoseconds on `CLOCK_MONOTONIC`.
    pub began: u64,
}

impl Handshake {
    /// Silence runs no program, so the readers count a handshake as failed when it gets this old.
    pub const PATIENCE_NANOSECONDS: u64 = 1_000_000_000;
}
