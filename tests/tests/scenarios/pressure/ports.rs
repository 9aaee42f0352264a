//! Which source port an SNAT chooses.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::UdpSocket;

use sluice_tests::load::Flood;
use sluice_tests::{Answer, Cluster, Dial, Family, Must, Options, Protocol, Proxy, bind_patiently};

use super::bystanders::repeated_syns;
use super::listener::{Flow, Listener, PORT, assert_alive, paths};
use super::timeouts::expect_expiry;
use super::{scenario, with_flags};
use crate::runner::Scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario(a_port_rests_while_the_server_is_in_time_wait),
        scenario(a_port_below_1024_stays_below_1024),
        scenario(a_socket_keeps_its_port_without_random_fully)
            .setup(|setup| with_flags(setup.nodes(1), &["--random-fully=false"])),
        scenario(one_destination_can_have_60_000_ports)
            .setup(|setup| with_flags(setup, &["--max-flows=500000"]))
            .differs("conntrack gives up its search for a port early"),
    ]
}

fn a_port_rests_while_the_server_is_in_time_wait(c: &Cluster) {
    // If ports were chosen blindly, about eight of these would meet.
    const CONNECTIONS: u16 = 1000;
    let [node] = c.nodes();
    let mut last = Vec::new();
    for listener in Listener::on(&paths(c), PORT, Protocol::Tcp).iter().filter(|l| l.hides_client) {
        let repeated = repeated_syns(&listener.client);
        let ends = listener.open_each(10_000..10_000 + CONNECTIONS, |flow| {
            let source = flow.source();
            let Flow { client, server, seen_as, .. } = flow;
            drop(server);
            client.socket().read_to_end(&mut Vec::new())?;
            Ok((source, seen_as.port()))
        });
        let ports = BTreeSet::from_iter(ends.iter().map(|&(_, port)| port));
        assert_eq!(ports.len(), ends.len(), "{listener} used a port twice");
        assert_eq!(repeated_syns(&listener.client), repeated, "{listener} repeated a SYN");
        last.extend(ends.last().map(|&(source, _)| (source, listener.dial)));
    }
    if node.agent.proxy() == Proxy::Sluice {
        expect_expiry(node, &last, 60..=121);
    }
}

fn a_port_below_1024_stays_below_1024(c: &Cluster) {
    let paths = paths(c);
    for mut listener in Protocol::COMMON.map(|p| Listener::on(&paths, PORT, p)).concat() {
        let mut flows = Vec::from([22, 871, 1023].map(|port| listener.open(port)));
        if listener.is_masqueraded() {
            // This pod finds its own port taken.
            listener.client = paths.near.host.clone();
            flows.push(listener.open(flows[1].seen_as.port()));
        }
        for flow in &flows {
            assert!((1..1024).contains(&flow.seen_as.port()), "{flow} came from {}", flow.seen_as);
        }
        assert_alive(&flows);
        assert!(listener.open(1024).seen_as.port() >= 1024, "{listener} gained a privileged port");
    }
}

fn a_socket_keeps_its_port_without_random_fully(c: &Cluster) {
    let [node] = c.nodes();
    let [first, second] = ["first", "second"].map(|name| c.pod(name, node));
    c.probe(&first, c.outside.echo()).seen_as(node).answers();
    for family in Family::ALL {
        let peers = [&c.outside, &c.gateway].map(|peer| peer.echo().dial(family, Protocol::Udp));
        // The second port is in the host's ephemeral range, as most clients' are.
        for port in [20_000, 40_001] {
            let [kept, moved] = [&first, &second].map(|pod| {
                let socket = pod
                    .run(move || bind_patiently(|| UdpSocket::bind((family.unspecified(), port))));
                let socket = socket.must("binding");
                peers.map(|peer| ask(&socket, peer).source)
            });
            assert_eq!(kept, [(node.addresses[family], port).into(); 2]);
            assert!(moved.iter().all(|source| source.port() != port), "{moved:?}");

            let dial = c.outside.echo().dial(family, Protocol::Tcp);
            let options = Options { source_port: port, ..Options::default() };
            assert_eq!(first.connect_with(dial, options).must(dial).answer().source, kept[0]);
        }
    }
}

#[track_caller]
fn ask(socket: &UdpSocket, peer: Dial) -> Answer {
    let mut reply = [0; 256];
    socket.set_read_timeout(Some(Options::default().timeout)).must("setting a timeout");
    socket.send_to(b"?", peer.address).must(peer);
    let length = socket.recv(&mut reply).must(peer);
    Answer::parse(&reply[..length]).expect("an answer").0
}

fn one_destination_can_have_60_000_ports(c: &Cluster) {
    /// This many datagrams fit in the server's buffer.
    const BATCH: u32 = 100;
    let listeners = Listener::on(&paths(c), PORT, Protocol::Udp);
    for listener in listeners.iter().filter(|listener| listener.is_masqueraded()) {
        // Neighbours are resolved first, because few packets can wait for that.
        listener.open(1024);
        let server = UdpSocket::from(listener.socket.try_clone().must("the server's socket"));
        let (mut flood, mut seen) = (Flood::new(&listener.client, listener.dial), BTreeSet::new());
        for _ in 0..60_000 / BATCH {
            flood.send(BATCH);
            for _ in 0..BATCH {
                let received = server.recv_from(&mut [0]);
                let (_, source) = received.must(format_args!("{listener}, flow {}", seen.len()));
                assert!(seen.insert(source), "{listener} used {source} twice");
            }
        }
    }
}
