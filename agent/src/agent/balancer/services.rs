//! What the thread knows of Services.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use sluice_ebpf::{Addr, Balancing, MemberKey};

use crate::model::Name;

/// A Service that needs the thread.
pub struct Balanced {
    pub uid: Arc<str>,
    /// Of all its frontends.
    pub flags: Balancing,
    /// The other nodes that have its backends.
    pub peers: HashSet<Addr>,
    pub watched: Vec<MemberKey>,
}

pub type Services = HashMap<Name, Balanced>;
