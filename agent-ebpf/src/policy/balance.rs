//! Maglev's hash of a flow. Every node and every release must compute the same one, so it has no secret.

use crate::{Addr, Frontend, MaglevKey, MaglevPage, Port, SetId};

/// SplitMix64's finalizer.
#[inline(always)]
pub const fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

#[inline(always)]
pub const fn hash(addr: &Addr, port: Port) -> u64 {
    mix(mix(addr.folded()) ^ port.0 as u64)
}

/// Under session affinity all of a client's flows are alike.
#[inline(always)]
pub fn flow_hash(frontend: &Frontend, client: &Addr, port: Port) -> u32 {
    (hash(client, if frontend.affinity.0 == 0 { port } else { Port(0) }) >> 32) as u32
}

/// The page and the index in it at which a table has the flows with this hash.
#[inline(always)]
pub fn maglev_entry(set: SetId, hash: u32) -> (MaglevKey, u64) {
    const LEN: u64 = MaglevPage::LEN as u64;
    let entry = (u64::from(hash) * u64::from(MaglevPage::TABLE_LEN)) >> 32;
    (MaglevKey { set, page: entry / LEN }, entry % LEN)
}
