//! Each path's requests and replies, in both families.

use sluice_ebpf::Event;

use crate::{
    bench::*,
    build::{Transport::*, *},
};

/// Packets that open a flow, with and without options, each from a port of its own.
fn openers(from: Place, to: Place) -> Vec<Packet> {
    let mut packets = Vec::new();
    for family in FAMILIES {
        for (transport, options) in
            [(tcp(SYN), 0), (tcp(SYN), 3), (Udp, 0), (Udp, 8), (UdpWithoutChecksum, 1)]
        {
            let src = from.port(family, 40000 + packets.len() as u16);
            packets.push(Packet { options, ..Packet::new(src, to.at(family), transport) });
        }
    }
    packets
}

fn backend_for(packet: &Packet) -> std::net::SocketAddr {
    BACKEND.at(sluice::model::Family::of(packet.src.ip()))
}

#[test]
fn a_cluster_ip_is_translated_at_the_pods_link_alone() {
    let bench = bench();
    for request in openers(POD, SERVICE) {
        let inside = request.to(backend_for(&request));
        bench.turns(FROM_POD, &request, &inside);
        bench.passes(TO_UPLINK, &inside);
        bench.passes(FROM_UPLINK, &inside.reply());
        bench.turns(TO_POD, &inside.reply(), &request.reply());
    }
    assert_eq!(bench.flow_counts().flows, 10);
}

#[test]
fn a_node_port_keeps_the_client_for_a_local_backend() {
    let bench = bench();
    for request in openers(OUTSIDE, NODE_PORT) {
        let inside = request.to(backend_for(&request));
        bench.turns(FROM_UPLINK, &request, &inside);
        bench.passes(TO_POD, &inside);
        bench.passes(FROM_POD, &inside.reply());
        bench.turns(TO_UPLINK, &inside.reply(), &request.reply());
    }
}

#[test]
fn a_node_port_relays_to_a_remote_backend() {
    let bench = bench();
    for request in openers(OUTSIDE, NODE_PORT) {
        let inside = request.to(backend_for(&request));
        bench.turns(FROM_UPLINK, &request, &inside);
        let relayed = bench.masquerades(TO_UPLINK, &inside);
        bench.turns(FROM_UPLINK, &relayed.reply(), &inside.reply());
        bench.turns(TO_UPLINK, &inside.reply(), &request.reply());
    }
}

#[test]
fn a_pod_that_reaches_itself_sees_the_node() {
    let bench = bench();
    for request in openers(BACKEND, SERVICE) {
        let inside = request.to(backend_for(&request));
        bench.turns(FROM_POD, &request, &inside);
        let seen = bench.masquerades(TO_POD, &inside);
        bench.turns(FROM_POD, &seen.reply(), &inside.reply());
        bench.turns(TO_POD, &inside.reply(), &request.reply());
    }
}

#[test]
fn off_cluster_flows_are_masqueraded_to_ports_outside_the_hosts_ranges() {
    let bench = bench();
    let pings = FAMILIES
        .map(|family| Packet::new(POD.at(family), OUTSIDE.port(family, 0), Echo { reply: false }));
    for request in openers(POD, OUTSIDE).into_iter().chain(pings) {
        bench.passes(FROM_POD, &request);
        let sent = bench.masquerades(TO_UPLINK, &request);
        assert!(!(30000..=60999).contains(&sent.src.port()) && sent.src.port() >= 1024, "{sent:?}");
        bench.turns(TO_UPLINK, &request, &sent);
        bench.turns(FROM_UPLINK, &sent.reply(), &request.reply());
    }
}

#[test]
fn sctp_and_portless_protocols_change_only_their_addresses() {
    let bench = bench();
    for family in FAMILIES {
        let init = Packet::new(POD.at(family), SERVICE.port(family, 8080), Sctp { chunk: 1 });
        bench.turns(FROM_POD, &init, &init.to(BACKEND.at(family)));
        bench.turns(TO_POD, &init.to(BACKEND.at(family)).reply(), &init.reply());

        for transport in [Sctp { chunk: 1 }, Other(47)] {
            let request = Packet::new(POD.at(family), OUTSIDE.at(family), transport);
            let sent = request.from(NODE.port(family, request.src.port()));
            bench.turns(TO_UPLINK, &request, &sent);
            bench.turns(FROM_UPLINK, &sent.reply(), &request.reply());
            // A second pod would need another port.
            let rival = request.from(BACKEND.port(family, request.src.port()));
            bench.counts(TO_UPLINK, &rival.bytes(), DROP, Event::PortsExhausted);
        }
    }
}

#[test]
fn a_direct_flow_and_a_service_flow_from_one_port_stay_apart_in_either_order() {
    let bench = bench();
    for (index, via_service) in openers(POD, SERVICE).into_iter().enumerate() {
        let direct = via_service.to(backend_for(&via_service));
        let [first, second] =
            if index % 2 == 0 { [&via_service, &direct] } else { [&direct, &via_service] };
        bench.turns(FROM_POD, first, &direct);
        let port = second.source_port_in(&bench.run(FROM_POD, &second.bytes()).packet);
        assert_ne!(port, direct.src.port());
        let moved = direct.from((direct.src.ip(), port).into());
        bench.turns(FROM_POD, second, &moved);
        bench.turns(TO_POD, &direct.reply(), &first.reply());
        bench.turns(TO_POD, &moved.reply(), &second.reply());
    }
}

#[test]
fn a_host_flow_that_meets_a_claimed_key_gets_another_port() {
    let bench = bench();
    for family in FAMILIES {
        let pods = Packet::new(POD.at(family), OUTSIDE.at(family), Udp);
        let hosts = bench.masquerades(TO_UPLINK, &pods);
        let port = hosts.source_port_in(&bench.run_from(0, TO_UPLINK, &hosts.bytes()).packet);
        assert_ne!(port, hosts.src.port());
        bench.turns(FROM_UPLINK, &hosts.from(NODE.port(family, port)).reply(), &hosts.reply());
        bench.turns(FROM_UPLINK, &hosts.reply(), &pods.reply());
    }
}

#[test]
fn later_fragments_follow_the_first_and_never_leak() {
    let bench = bench();
    for (id, family) in (1..).zip(FAMILIES) {
        let request = Packet::new(POD.at(family), SERVICE.at(family), Udp).carrying(&[7; 100]);
        let expected = request.to(BACKEND.at(family)).fragments(id, 48);
        assert_eq!(
            request.fragments(id, 48).map(|fragment| bench.run(FROM_POD, &fragment).packet),
            expected
        );

        let request = request.to(OUTSIDE.at(family));
        bench.counts(TO_UPLINK, &request.fragments(id, 48)[1], DROP, Event::OrphanFragment);
        let sent = bench.masquerades(TO_UPLINK, &request);
        assert_eq!(
            request.fragments(id, 48).map(|fragment| bench.run(TO_UPLINK, &fragment).packet),
            sent.fragments(id, 48)
        );
    }
}

#[test]
fn traffic_that_is_not_ours_passes_untouched_and_takes_no_entry() {
    let bench = bench();
    for family in FAMILIES {
        for transport in [
            tcp(SYN),
            tcp(ACK),
            tcp(RST),
            Udp,
            Echo { reply: false },
            Other(50),
            Icmp { kind: 135, code: 0 },
        ] {
            let between_pods =
                Packet::new(POD.at(family), BACKEND.port(family, 9), transport.clone());
            for program in [FROM_POD, TO_UPLINK, FROM_UPLINK, TO_POD] {
                bench.passes(program, &between_pods);
            }
            bench.passes(
                FROM_UPLINK,
                &Packet::new(OUTSIDE.at(family), NODE.port(family, 22), transport),
            );
        }
        for transport in [tcp(SYN), tcp(ACK), Udp] {
            let hosts =
                Packet::new(NODE.port(family, 40000), OUTSIDE.at(family), transport.clone())
                    .bytes();
            assert_eq!(bench.run_from(0, TO_UPLINK, &hosts).packet, hosts);
            let in_transit =
                Packet::new(ROUTER.port(family, 1), OUTSIDE.at(family), transport).bytes();
            assert_eq!(bench.run_from(UPLINK, TO_UPLINK, &in_transit).packet, in_transit);
        }
    }
    let arp = [&[0; 12][..], &[0x08, 0x06], &[1; 28]].concat();
    assert_eq!(bench.run(FROM_POD, &arp).packet, arp);
    assert_eq!(bench.flow_counts().flows, 0);
}

#[test]
fn replies_to_an_inbound_flow_keep_the_pods_address() {
    let bench = bench();
    for request in openers(OUTSIDE, POD) {
        bench.passes(FROM_UPLINK, &request);
        bench.passes(TO_UPLINK, &request.reply());
    }
}

#[test]
fn a_reply_that_netfilter_has_given_its_frontend_back_passes() {
    let bench = bench();
    for request in openers(OUTSIDE, SERVICE) {
        bench.passes(TO_UPLINK, &request.reply());
    }
}

#[test]
fn a_draining_node_translates_only_the_flows_that_it_has() {
    let bench = bench();
    let requests = openers(POD, SERVICE);
    for request in &requests {
        bench.turns(FROM_POD, request, &request.to(backend_for(request)));
    }
    bench.configure(|config| config.options |= sluice_ebpf::Options::DRAINING);
    for request in requests {
        bench.turns(TO_POD, &request.to(backend_for(&request)).reply(), &request.reply());
        bench.passes(FROM_POD, &request.from((request.src.ip(), request.src.port() + 100).into()));
    }
    assert_eq!(bench.flow_counts().flows, 10);
}
