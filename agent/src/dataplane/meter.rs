//! Reading what the programs measure. Any number of readers can run at once.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use aya::{Ebpf, maps, programs::CgroupSkb};
use aya_obj::generated::bpf_attach_type::{BPF_CGROUP_INET_EGRESS, BPF_CGROUP_INET_INGRESS};
use bytemuck::Pod;
use sluice_ebpf::{Handshake, MAPS, MemberKey, Meter, MeterLease, specs};

use super::{
    Map, Maps, PinDir,
    flows::monotonic,
    programs::{Bindings, explain, load_unpinned},
    sys::{self, RawMap},
};

/// A row that stays the same for this long is removed, to make room.
const LONGEST_IDLE: Duration = Duration::from_secs(60);

/// Has the programs measure for at least this much longer.
pub fn extend_lease(maps: &Maps, by: Duration) -> io::Result<()> {
    let until = (monotonic()? + by).as_nanos() as u64;
    maps.meter_lease.put(&0, &MeterLease(until.max(maps.meter_lease.single()?.0)))
}

pub struct Reader {
    /// The pinned maps, and this reader's own, which its socket programs write.
    sources: [Source; 2],
    /// The socket programs stay attached until these close, however this process ends.
    _links: Vec<OwnedFd>,
    read_at: Duration,
}

struct Source {
    meters: Map<MemberKey, Meter>,
    handshakes: Map<u64, Handshake>,
    /// Each row as it was last read, and when it last changed.
    seen: HashMap<MemberKey, (Meter, Duration)>,
}

impl Reader {
    pub fn open(pins: &PinDir, maps: &Maps, cgroup_root: &Path) -> Result<Self> {
        let mut bindings = Bindings::default();
        for map in MAPS {
            let binding = (pins.map(map, &maps.flow_table), None);
            bindings.maps.insert(map.symbol, binding);
        }
        let own = [specs::meters, specs::handshakes];
        let mut ebpf = load_unpinned(pins, bindings, &own)?;
        let cgroup = File::open(cgroup_root)?;
        let mut links = Vec::new();
        for (name, hook) in
            [("meter_requests", BPF_CGROUP_INET_EGRESS), ("meter_replies", BPF_CGROUP_INET_INGRESS)]
        {
            let mut attach = || {
                let program: &mut CgroupSkb =
                    ebpf.program_mut(name).context("absent")?.try_into()?;
                program.load().map_err(|error| explain(name, error))?;
                anyhow::Ok(sys::create_link(
                    program.fd()?.as_fd(),
                    cgroup.as_raw_fd() as u32,
                    hook,
                    0,
                )?)
            };
            links.push(attach().with_context(|| {
                format!("cannot attach the program {name} to {}", cgroup_root.display())
            })?);
        }
        let source = |meters, handshakes| Source { meters, handshakes, seen: HashMap::new() };
        let sources = [
            source(maps.meters.clone(), maps.handshakes.clone()),
            source(own_map(&ebpf, own[0].symbol)?, own_map(&ebpf, own[1].symbol)?),
        ];
        let mut reader = Self { sources, _links: links, read_at: monotonic()? };
        reader.read()?;
        Ok(reader)
    }

    /// What each backend has had since the last call, and how long ago that was.
    pub fn read(&mut self) -> io::Result<(HashMap<MemberKey, Meter>, Duration)> {
        let (now, mut added) = (monotonic()?, HashMap::<_, Meter>::new());
        let before = std::mem::replace(&mut self.read_at, now);
        for source in &mut self.sources {
            source.read(now, &mut added)?;
            source.handshakes.scan(|_, handshake| {
                let limit = Duration::from_nanos(handshake.began + Handshake::PATIENCE_NANOSECONDS);
                if before < limit && limit <= now {
                    added.entry(handshake.meter).or_default().failed += 1;
                }
                true
            })?;
        }
        Ok((added, now - before))
    }
}

impl Source {
    fn read(&mut self, now: Duration, added: &mut HashMap<MemberKey, Meter>) -> io::Result<()> {
        let earlier = std::mem::take(&mut self.seen);
        for (key, meter) in self.meters.entries()? {
            let (last, mut changed) = earlier.get(&key).copied().unwrap_or((Meter::default(), now));
            if meter != last {
                // Another reader may have removed the row, so that it has started again.
                added.entry(key).or_default().add(&meter.since(&last).unwrap_or(meter));
                changed = now;
            }
            if now - changed < LONGEST_IDLE {
                self.seen.insert(key, (meter, changed));
            } else {
                self.meters.delete(&key)?;
            }
        }
        Ok(())
    }
}

fn own_map<K: Pod, V: Pod>(ebpf: &Ebpf, symbol: &str) -> Result<Map<K, V>> {
    let (Some(maps::Map::HashMap(data)) | Some(maps::Map::LruHashMap(data))) = ebpf.map(symbol)
    else {
        anyhow::bail!("the programs have no map {symbol}");
    };
    Map::new(Arc::new(RawMap::with_id(data.info()?.id())?)).context("the map has other types")
}
