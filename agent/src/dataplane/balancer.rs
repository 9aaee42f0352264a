//! Reading what the programs know of backends' loads and of the tunnel's peers.

use std::{collections::HashSet, io};

use sluice_ebpf::{Load, LoadKey, MemberKey};

use super::{Maps, flows::now};

impl Maps {
    pub fn load_key(&self, MemberKey { port, backend }: &MemberKey) -> io::Result<LoadKey> {
        Ok(self.flow_secret.single()?.load_key(*port, &backend.addr, backend.port))
    }

    /// Its open connections include the older ones.
    pub fn load_of(&self, member: &MemberKey) -> io::Result<Load> {
        let key = self.load_key(member)?;
        let (load, older) =
            (self.loads.get(&key)?.unwrap_or_default(), self.older_connections.get(&key)?);
        Ok(Load { open: load.open.max(0) + older.unwrap_or(0) as i64, ..load })
    }

    pub fn ejected(&self) -> io::Result<HashSet<LoadKey>> {
        let (loads, now) = (self.loads.entries()?, now()?);
        Ok(loads
            .into_iter()
            .filter(|(_, load)| load.is_ejected(u32::MAX, now))
            .map(|(key, _)| key)
            .collect())
    }

    /// How many of the Nodes that the tunnel should lead to answer, and how many do not.
    pub fn tunnel_peer_counts(&self) -> io::Result<[u64; 2]> {
        let mut counts = [0; 2];
        for node in
            HashSet::<_>::from_iter(self.backend_nodes.entries()?.into_iter().map(|(_, node)| node))
        {
            counts[usize::from(self.tunnel_peers.get(&node)?.unwrap_or_default().answers == 0)] +=
                1;
        }
        Ok(counts)
    }
}
