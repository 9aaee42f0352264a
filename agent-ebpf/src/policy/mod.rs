//! The decisions about a new flow: which frontend, which backend set, whether to admit it and whether to masquerade it.
//!
//! They are pure functions of what [`Lookup`] finds. The programs call them on the maps in the kernel, and
//! `sluice explain` on the same maps from outside, so the two cannot disagree.

pub mod balance;
pub mod egress;
pub mod engine;
pub mod ingress;
mod lookup;
pub mod service;
pub mod socket;
pub mod tunnel;

pub use lookup::Lookup;
