//! Any history of events, relists, restarts and failed writes must end in the maps of a fresh start.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashSet},
    io,
    net::IpAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use fastrand::Rng;
use sluice_ebpf::{Addr, BackendKey, Frontend, MapSpec, Marked};

use super::ServiceSync;
use crate::{
    config::Limits,
    model::*,
    model::{Changes, Cluster},
    plan::Surroundings,
    writer::{ServiceTables, ServiceWriter, Store, Stores},
};

type Rows = BTreeMap<(&'static str, Vec<u8>), Vec<u8>>;

const PREFILTER: &str = sluice_ebpf::specs::address_prefilter.name;

/// Stands in for the kernel's maps. After every write it checks what a packet could meet.
#[derive(Default)]
struct Kernel {
    rows: RefCell<Rows>,
    failures: RefCell<Option<Rng>>,
    writes: Cell<usize>,
}

impl Kernel {
    /// The rows, with each set's backends sorted: their order is all that may depend on history.
    fn sorted(&self) -> Rows {
        let mut rows = self.rows.borrow().clone();
        let mut sets = BTreeMap::<_, Vec<_>>::new();
        for ((_, key), backend) in rows.iter_mut().filter(|((map, _), _)| *map == "backends") {
            sets.entry(pod_read_unaligned::<BackendKey>(key).set.0).or_default().push(backend);
        }
        for slots in sets.into_values() {
            let mut backends = Vec::from_iter(slots.iter().map(|backend| (**backend).clone()));
            backends.sort();
            slots.into_iter().zip(backends).for_each(|(slot, backend)| *slot = backend);
        }
        rows
    }

    fn write(&self, map: &str, change: impl FnOnce(&mut Rows)) -> io::Result<()> {
        // An array allocates nothing, so it cannot run out of memory.
        let mut failures = self.failures.borrow_mut();
        if map != PREFILTER && failures.as_mut().is_some_and(|random| random.u8(..20) == 0) {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        self.writes.set(self.writes.get() + 1);
        let mut rows = self.rows.borrow_mut();
        change(&mut rows);
        rows.retain(|(map, _), value| *map != PREFILTER || *value != [0; 8]);
        for (map, key) in rows.keys() {
            let mark = match *map {
                "addresses" => pod_read_unaligned::<Addr>(key).mark(),
                "targets" => pod_read_unaligned::<sluice_ebpf::Endpoint>(key).mark(),
                _ => continue,
            };
            let word = rows.get(&(PREFILTER, bytes_of(&mark.word()).to_vec()));
            let word = word.map_or(0, |word| pod_read_unaligned::<u64>(word));
            assert!(word & mark.bit() != 0, "the prefilter hides a key of {map}");
        }
        for (_, value) in rows.iter().filter(|((map, _), _)| *map == "frontends") {
            let frontend: Frontend = pod_read_unaligned(value);
            for set in [frontend.internal, frontend.external] {
                let has = |slot| {
                    let key = bytes_of(&BackendKey { set: set.id, slot }).to_vec();
                    rows.contains_key(&("backends", key))
                };
                assert!((0..set.len.into()).all(has), "a frontend points at missing backends");
            }
        }
        Ok(())
    }
}

struct FakeMap(Rc<Kernel>, &'static str);

impl Stores for Rc<Kernel> {
    fn store<K: Pod, V: Pod>(&self, map: &MapSpec) -> io::Result<Box<dyn Store<K, V>>> {
        Ok(Box::new(FakeMap(self.clone(), map.name)))
    }
}

impl<K: Pod, V: Pod> Store<K, V> for FakeMap {
    fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.0.write(self.1, |rows| {
            drop(rows.insert((self.1, bytes_of(key).into()), bytes_of(value).into()))
        })
    }

    fn delete(&self, key: &K) -> io::Result<()> {
        self.0.write(self.1, |rows| drop(rows.remove(&(self.1, bytes_of(key).into()))))
    }

    fn entries(&self) -> io::Result<Vec<(K, V)>> {
        let rows = self.0.rows.borrow();
        let ours = rows.iter().filter(|((map, _), _)| *map == self.1);
        Ok(ours
            .map(|((_, key), value)| (pod_read_unaligned(key), pod_read_unaligned(value)))
            .collect())
    }
}

struct Agent {
    cluster: Cluster,
    changes: Changes,
    sync: ServiceSync,
    problems: Vec<Problem>,
    clock: Instant,
}

type World = BTreeMap<(Kind, Name), Object>;

impl Agent {
    fn start(kernel: &Rc<Kernel>, world: &World, frontends: u32) -> Self {
        let limits = Limits { flows: 0, frontends, backends: u32::MAX, affinity: 0 };
        let tables = ServiceTables::adopt(kernel, &limits).unwrap();
        let (cluster, changes, problems) = Default::default();
        let mut agent = Self {
            cluster,
            changes,
            sync: ServiceSync::new(ServiceWriter::new(tables), limits),
            problems,
            clock: Instant::now(),
        };
        agent.relist(world);
        agent
    }

    fn apply(&mut self, update: Update) {
        self.cluster.apply(update, &mut self.changes);
    }

    fn relist(&mut self, world: &World) {
        for kind in [Kind::EndpointSlice, Kind::Service] {
            self.apply(Update::ListStarted(kind));
            for ((_, name), object) in world.iter().filter(|((of, _), _)| *of == kind) {
                self.apply(Update::Apply(name.clone(), object.clone()));
            }
            self.apply(Update::ListFinished(kind));
        }
    }

    /// One turn of the agent, long after the last. True if every write succeeded.
    fn turn(&mut self) -> bool {
        let surroundings = Surroundings {
            node_name: "here".into(),
            node_exists: true,
            zone: Some("a".into()),
            ..Default::default()
        };
        let changed: HashSet<_> = std::mem::take(&mut self.changes).services;
        let synced = self.sync.sync(
            &self.cluster,
            &surroundings,
            changed,
            |_, _| {},
            |problem| self.problems.push(problem),
        );
        let mut sweep = || {
            self.clock += Duration::from_secs(60);
            self.sync.writer.sweep(self.clock).is_ok()
        };
        // The first sweep starts the grace period of adopted rows.
        sweep() & sweep() & synced.is_ok()
    }
}

fn ip(family: Family, network: u8, host: u8) -> IpAddr {
    match family {
        Family::V4 => [10, network, 0, host].into(),
        Family::V6 => [0xfd00, network.into(), 0, 0, 0, 0, 0, host.into()].into(),
    }
}

fn some<T>(random: &mut Rng, items: impl IntoIterator<Item = T>) -> Vec<T> {
    items.into_iter().filter(|_| random.bool()).collect()
}

const PORTS: [(&str, Protocol); 3] =
    [("a", Protocol::Tcp), ("b", Protocol::Udp), ("c", Protocol::Sctp)];

/// Services draw on few addresses and ports, so they often clash.
fn service(random: &mut Rng, number: u8) -> Service {
    let shared = |random: &mut Rng| some(random, Family::ALL.map(|family| ip(family, 96, 1)));
    let policy = |random: &mut Rng| {
        if random.bool() { TrafficPolicy::Local } else { TrafficPolicy::Cluster }
    };
    let node_port = random.bool().then(|| random.u16(30000..30002));
    Service {
        uid: format!("{number}-{}", random.u8(..2)).into(),
        created: random.i64(0..3),
        cluster_ips: Family::ALL[..random.usize(1..=2)]
            .iter()
            .map(|&family| ip(family, 96, number))
            .collect(),
        ports: some(
            random,
            PORTS.map(|(name, protocol)| ServicePort {
                name: name.into(),
                protocol,
                port: 80,
                node_port,
            }),
        ),
        external_ips: shared(random),
        load_balancer_ips: shared(random),
        source_ranges: some(
            random,
            ["10.1.0.0/16", "10.2.0.0/16", "fd00::/64"].map(|range| range.parse().unwrap()),
        ),
        node_port_sources: (node_port == Some(30000))
            .then(|| ["10.1.0.0/16".parse().unwrap()].into()),
        internal_policy: policy(random),
        external_policy: policy(random),
        affinity_seconds: random.bool().then_some(60),
        health_check_node_port: random.bool().then_some(31000 + u16::from(number)),
        balancer: Default::default(),
    }
}

fn slice(random: &mut Rng) -> Slice {
    let (family, port) = (Family::ALL[random.usize(..2)], random.u16(80..82));
    let endpoint = |_| Endpoint {
        addr: ip(family, 244, random.u8(..5)),
        local: random.bool(),
        node: Default::default(),
        ready: random.u8(..4) > 0,
        serving: random.u8(..4) > 0,
        terminating: random.bool(),
        hints: random.bool().then(|| {
            Box::new(Hints {
                nodes: some(random, ["here".into()]),
                zones: some(random, ["a".into()]),
            })
        }),
    };
    Slice {
        endpoints: (0..3).map(endpoint).collect(),
        service: format!("s{}", random.u8(..4)).into(),
        family,
        ports: some(
            random,
            PORTS.map(|(name, protocol)| SlicePort { name: name.into(), protocol, port }),
        ),
        triggered: None,
    }
}

fn mutate(random: &mut Rng, world: &mut World) -> Update {
    let number = random.u8(..4);
    let (kind, object) = match random.bool() {
        true => (Kind::Service, Object::Service(service(random, number))),
        false => (Kind::EndpointSlice, Object::Slice(slice(random))),
    };
    let name = Name::new("test", &format!("s{number}"));
    if random.u8(..5) == 0 {
        world.remove(&(kind, name.clone()));
        return Update::Delete(kind, name);
    }
    world.insert((kind, name.clone()), object.clone());
    Update::Apply(name, object)
}

fn rows_of_a_fresh_start(world: &World) -> Rows {
    let kernel = Rc::new(Kernel::default());
    assert!(Agent::start(&kernel, world, u32::MAX).turn());
    kernel.sorted()
}

#[test]
fn any_history_ends_in_the_maps_of_a_fresh_start() {
    for seed in 0..60 {
        let (mut random, mut world, kernel) =
            (Rng::with_seed(seed), World::new(), Rc::new(Kernel::default()));
        let mut agent = Agent::start(&kernel, &world, u32::MAX);
        kernel.failures.replace(Some(random.fork()));
        for _ in 0..60 {
            let update = mutate(&mut random, &mut world);
            match random.u8(..12) {
                0 => agent.relist(&world),
                1 => agent = Agent::start(&kernel, &world, u32::MAX),
                _ => agent.apply(update),
            }
            if random.bool() {
                agent.turn();
            }
        }
        kernel.failures.take();
        assert!(agent.turn(), "seed {seed}");
        assert!(kernel.sorted() == rows_of_a_fresh_start(&world), "seed {seed}");

        let writes = kernel.writes.get();
        agent = Agent::start(&kernel, &world, u32::MAX);
        assert!(agent.turn());
        assert_eq!(kernel.writes.get(), writes, "seed {seed}: a restart wrote");

        agent.relist(&World::new());
        assert!(agent.turn());
        assert_eq!(*kernel.rows.borrow(), Rows::new(), "seed {seed}");
    }
}

#[test]
fn a_service_that_does_not_fit_waits_for_room_and_displaces_none() {
    let entry = |number: u8, created| {
        let ports = vec![ServicePort {
            name: "".into(),
            protocol: Protocol::Tcp,
            port: 80,
            node_port: None,
        }];
        let service = Service {
            created,
            cluster_ips: vec![ip(Family::V4, 96, number)],
            ports,
            ..Service::default()
        };
        ((Kind::Service, Name::new("test", &format!("s{number}"))), Object::Service(service))
    };
    let (served, older, kernel) =
        (World::from([entry(1, 5)]), World::from([entry(2, 0)]), Rc::new(Kernel::default()));
    assert!(Agent::start(&kernel, &served, 1).turn());

    let mut agent =
        Agent::start(&kernel, &served.clone().into_iter().chain(older.clone()).collect(), 1);
    assert!(agent.turn());
    assert!(kernel.sorted() == rows_of_a_fresh_start(&served));
    let [problem] = &agent.problems[..] else { panic!("{:?}", agent.problems) };
    assert!(
        &*problem.name.name == "s2" && problem.message.contains("--max-frontends"),
        "{problem:?}"
    );

    agent.relist(&older);
    assert!(agent.turn() && agent.sync.retry_crowded_out() && agent.turn());
    assert!(kernel.sorted() == rows_of_a_fresh_start(&older));
}

/// One Service with three ports.
fn large(endpoints: impl IntoIterator<Item = u16>) -> World {
    let ports = ["a", "b", "c"].into_iter().zip(80..);
    let service = Service {
        cluster_ips: vec![ip(Family::V4, 96, 1)],
        ports: Vec::from_iter(ports.clone().map(|(name, port)| ServicePort {
            name: name.into(),
            protocol: Protocol::Tcp,
            port,
            node_port: None,
        })),
        ..Service::default()
    };
    let endpoint = |number: u16| Endpoint {
        addr: std::net::Ipv4Addr::from_bits(0x0af4_0000 + u32::from(number)).into(),
        local: false,
        node: Default::default(),
        ready: true,
        serving: true,
        terminating: false,
        hints: None,
    };
    let slice = Slice {
        service: "large".into(),
        family: Family::V4,
        ports: ports
            .map(|(name, port)| SlicePort { name: name.into(), protocol: Protocol::Tcp, port })
            .collect(),
        endpoints: endpoints.into_iter().map(endpoint).collect(),
        triggered: None,
    };
    let name = Name::new("test", "large");
    World::from([
        ((Kind::Service, name.clone()), Object::Service(service)),
        ((Kind::EndpointSlice, name), Object::Slice(slice)),
    ])
}

#[test]
fn a_change_costs_the_same_writes_in_a_service_of_any_size() {
    let writes = |size: u16| {
        let kernel = Rc::new(Kernel::default());
        let mut agent = Agent::start(&kernel, &large(1..size), u32::MAX);
        assert!(agent.turn());
        [0..size, 1..size, 2..size + 1].map(|endpoints| {
            let before = kernel.writes.get();
            agent.relist(&large(endpoints));
            assert!(agent.turn());
            kernel.writes.get() - before
        })
    };
    assert_eq!(writes(4), writes(40));
    assert!(writes(4).into_iter().all(|count| (1..100).contains(&count)));
}

#[test]
fn a_service_that_does_not_fit_after_a_restart_keeps_its_rows() {
    for seed in 0..60 {
        let (mut random, mut world) = (Rng::with_seed(seed), World::new());
        (0..30).for_each(|_| drop(mutate(&mut random, &mut world)));
        let kernel = Rc::new(Kernel::default());
        assert!(Agent::start(&kernel, &world, u32::MAX).turn());
        let before = kernel.sorted();
        // Nothing fits any more.
        assert!(Agent::start(&kernel, &world, 0).turn());
        let lost = before.keys().filter(|key| !kernel.sorted().contains_key(key));
        let lost = Vec::from_iter(lost.map(|(map, _)| *map));
        // These may hold rows that no frontend leads to.
        let unreachable = ["members", "targets", "addresses", "sources", PREFILTER];
        assert!(lost.iter().all(|map| unreachable.contains(map)), "seed {seed}: {lost:?}");
    }

    let (world, kernel) = (large(0..5), Rc::new(Kernel::default()));
    assert!(Agent::start(&kernel, &world, 3).turn());
    assert!(Agent::start(&kernel, &world, 2).turn());
    assert!(kernel.sorted() == rows_of_a_fresh_start(&world));
}
