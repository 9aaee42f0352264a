//! Source ports: sharing them, reusing them and running out of them.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use sluice_tests::{
    Cluster, Connection, Dial, ECHO_PORT, Host, Must, Options, PATIENCE, Port, Protocol, Service,
    Setup,
};

use super::paths::{SPARE_PORT, assert_answered, close, route_to_pod};
use super::{by_packet, drops, scenario};
use crate::common::client_near_far;
use crate::runner::Scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario(ports_are_reused_promptly_and_exhaustion_is_counted)
            .setup(|setup| by_packet(setup).flag("--to-ports=20000-20003"))
            .once(),
        scenario(host_and_pod_share_a_port_in_either_order)
            .setup(|setup| by_packet(setup).flag("--to-ports=20000-20001"))
            .once(),
        scenario(flows_survive_their_port_becoming_a_node_port)
            .setup(|setup| by_packet(setup).flag(format!("--to-ports={SPARE_PORT}")))
            .once(),
        scenario(one_port_reaches_one_backend_by_three_addresses),
        crate::runner::scenario(one_port_reaches_one_backend_by_a_host_port_and_a_service)
            .setup(Setup::with_netfilter_nat)
            .on_every_kernel(),
        scenario(a_reused_port_reaches_the_new_backend).once(),
    ]
}

#[track_caller]
pub fn connect_from(host: &Host, source_port: u16, dial: Dial) -> Connection {
    let source = Some(host.addresses[dial.family()]);
    let options = Options { source, source_port, ..Options::default() };
    host.connect_with(dial, options).must(format_args!("{}:{source_port} to {dial}", host.name))
}

fn ports_are_reused_promptly_and_exhaustion_is_counted(c: &Cluster) {
    let [node] = c.nodes();
    let pods = ["one", "two", "three"].map(|name| c.pod(name, node));
    c.probe(&pods[2], c.gateway.echo().udp()).answers();
    for dial in c.outside.echo().tcp() {
        let exhausted = drops(node, "ports_exhausted");
        for pod in pods.iter().cycle().take(150) {
            let mut connection = pod.connect(dial);
            assert!((20000..=20003).contains(&connection.answer().source.port()));
            close(connection);
        }
        assert_eq!(
            drops(node, "ports_exhausted"),
            exhausted,
            "closed connections kept their ports"
        );

        let mut held = Vec::from_iter((0..4).map(|_| pods[0].connect(dial)));
        let exhausted = drops(node, "ports_exhausted");
        let briefly = Options { timeout: Duration::from_millis(250), ..Options::default() };
        let fifth = pods[1].connect_with(dial, briefly).err().map(|error| error.kind());
        assert_eq!(fifth, Some(ErrorKind::TimedOut));
        assert!(drops(node, "ports_exhausted") > exhausted);
        assert_answered(&mut held);
        pods[1].connect(c.gateway.echo().dial(dial.family(), Protocol::Tcp)).answer();
        close(held.remove(0));
        pods[1].connect(dial).answer();
    }
}

fn host_and_pod_share_a_port_in_either_order(c: &Cluster) {
    let [node] = c.nodes();
    let pod = c.pod("client", node);
    for dial in c.outside.echo() {
        let mut hosts = connect_from(node, 20000, dial);
        assert_eq!(hosts.answer().source.port(), 20000);
        let mut pods = connect_from(&pod, 20000, dial);
        assert_eq!(pods.answer().source.port(), 20001);
        assert_answered(&mut [hosts, pods]);
    }
    for dial in c.gateway.echo() {
        let mut pods = connect_from(&pod, 20000, dial);
        let taken = pods.answer().source;
        let mut hosts = connect_from(node, taken.port(), dial);
        assert_ne!(hosts.answer().source, taken);
        assert_answered(&mut [pods, hosts]);
    }
}

fn flows_survive_their_port_becoming_a_node_port(c: &Cluster) {
    let [node] = c.nodes();
    let (pod, backend) = (c.pod("client", node), c.pod("backend", node));
    let mut flows = Vec::from_iter(c.gateway.echo().into_iter().map(|dial| pod.connect(dial)));
    for flow in &mut flows {
        assert_eq!(flow.answer().source.port(), SPARE_PORT);
    }
    for dial in c.outside.echo() {
        flows.push(connect_from(node, SPARE_PORT, dial));
        if dial.protocol == Protocol::Udp {
            let (source, source_port) = (Some(node.addresses[dial.family()]), SPARE_PORT + 1);
            let options = Options { source, source_port, unconnected: true, ..Options::default() };
            flows.push(node.connect_with(dial, options).must("an unconnected socket"));
        }
    }
    assert_answered(&mut flows);

    let ports = [0, 1].map(|n| {
        Port::pair(80 + n, ECHO_PORT).map(|port| Port { node_port: SPARE_PORT + n, ..port })
    });
    let web = Service::new("web").ports(ports.into_iter().flatten()).with_node_ports();
    let web = c.apply(web.backends(&[&backend]));
    c.probe(&c.outside, web.node_port(node)).reaches(&[&backend]);
    assert_answered(&mut flows);
}

fn one_port_reaches_one_backend_by_three_addresses(c: &Cluster) {
    let [node] = c.nodes();
    let [client, near, far] = client_near_far(c);
    route_to_pod(c, near.addresses);
    let [to_near, to_far] = [&near, &far].map(|pod| {
        let service = |name| Service::new(&format!("{}-{name}", pod.name)).with_node_ports();
        ["a", "b"].map(|name| c.apply(service(name).backends(&[pod])))
    });
    c.settle();
    let cases = [
        (&*client, to_near[0].cluster_ip() + to_near[1].cluster_ip() + near.echo()),
        (&*client, to_far[0].cluster_ip() + to_far[1].cluster_ip() + far.echo()),
        (&c.outside, to_near[0].node_port(node) + to_near[1].node_port(node) + near.echo()),
    ];
    let mut ports = 20000..;
    for (client, target) in cases {
        for family in sluice_tests::Family::ALL {
            let mut dials = Vec::from_iter(target.clone().family(family));
            // The direct flow comes last, then first.
            for port in ports.by_ref().take(2) {
                share_a_port(client, port, &dials);
                dials.reverse();
            }
        }
    }
}

/// Netfilter makes a hostPort's DNAT, so that connection has its reply tuple in conntrack alone.
fn one_port_reaches_one_backend_by_a_host_port_and_a_service(c: &Cluster) {
    let [node] = c.nodes();
    let near = c.pod("near", node);
    let (v4, v6) = (near.addresses.v4, near.addresses.v6);
    node.nft(format!(
        "table inet portmap {{
            chain pre {{
                type nat hook prerouting priority -100
                tcp dport {SPARE_PORT} dnat ip to {v4}:{ECHO_PORT}
                tcp dport {SPARE_PORT} dnat ip6 to [{v6}]:{ECHO_PORT}
            }}
        }}"
    ));
    let web =
        c.apply(Service::new("web").with_balancer().external_policy("Local").backends(&[&near]));
    let target = (node.addresses.port(SPARE_PORT) + web.balancer_ip()).tcp();
    c.probe(&c.outside, &target).reaches(&[&near]);
    for family in sluice_tests::Family::ALL {
        let mut dials = Vec::from_iter(target.clone().family(family));
        for port in [20000, 20001] {
            let connect = |&dial| connect_from(&c.outside, port, dial);
            assert_answered(&mut Vec::from_iter(dials.iter().map(connect)));
            dials.reverse();
        }
    }
}

fn share_a_port(client: &Host, port: u16, dials: &[Dial]) {
    let over = |protocol| dials.iter().filter(move |dial| dial.protocol == protocol);
    let mut streams = Vec::from_iter(over(Protocol::Tcp).map(|&d| connect_from(client, port, d)));
    assert_answered(&mut streams);

    let own = SocketAddr::new(client.addresses[dials[0].family()], port);
    let socket = client.run(move || UdpSocket::bind(own)).must("binding");
    socket.set_read_timeout(Some(PATIENCE)).must("setting a timeout");
    for dial in over(Protocol::Udp).chain(over(Protocol::Udp)) {
        socket.send_to(b"hello", dial.address).must("sending");
        let (_, sender) = socket.recv_from(&mut [0; 256]).must(format_args!("asking {dial}"));
        assert_eq!(sender, dial.address);
    }
}

pub fn a_reused_port_reaches_the_new_backend(c: &Cluster) {
    let [node] = c.nodes();
    let [client, near, far] = client_near_far(c);
    let web = Service::new("web").with_node_ports();
    // Every backend goes on answering, so a SYN that followed the old flow would show.
    for (backend, reset) in [(&near, false), (&far, true), (&client, false), (&near, true)] {
        c.apply(web.clone().backends(&[backend]));
        c.settle();
        for (client, target) in [(&*client, web.cluster_ip()), (&c.outside, web.node_port(node))] {
            for dial in target.tcp() {
                let mut connection = connect_from(client, 20000, dial);
                assert_eq!(connection.answer().backend, backend.name, "through {dial}");
                if reset {
                    connection.socket().set_linger(Some(Duration::ZERO)).must("aborting");
                } else {
                    close(connection);
                }
            }
        }
    }
}
