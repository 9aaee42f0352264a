use serde_json::{Value, json};

use super::convert::*;
use crate::model::*;

fn decoded(kind: Kind, object: &Value) -> Decoded {
    let scope = Scope { node: "node-1".into(), all_pods: false, node_names: false };
    decode_or_skip(kind, object.to_string().as_bytes(), &scope)
}

macro_rules! converted {
    ($kind:ident as $variant:ident, $($json:tt)+) => {
        match decoded(Kind::$kind, &json!($($json)+)).object {
            Some(Object::$variant(object)) => object,
            other => panic!("{other:?}"),
        }
    };
}

fn texts<T: ToString>(values: &[T]) -> Vec<String> {
    values.iter().map(T::to_string).collect()
}

#[test]
fn a_load_balancer_is_read_in_full() {
    let service = converted!(Service as Service, {
        "metadata": {"uid": "u", "creationTimestamp": "1970-01-01T00:01:00Z", "managedFields": [{}]},
        "spec": {
            "type": "LoadBalancer",
            "clusterIPs": ["10.96.0.011", "FD00::0:1"],
            "externalIPs": ["::ffff:192.0.2.1", "192.0.2.1"],
            "ports": [{"port": 53, "protocol": "UDP", "nodePort": 30053}, {"name": "b", "port": 80}],
            "loadBalancerSourceRanges": [" 10.1.2.3/8 "],
            "externalTrafficPolicy": "Local",
            "healthCheckNodePort": 31000,
            "sessionAffinity": "ClientIP",
        },
        "status": {"loadBalancer": {"ingress": [
            {"ip": "192.0.2.2"},
            {"ip": "192.0.2.3", "ipMode": "VIP"},
            {"ip": "192.0.2.4", "ipMode": "Proxy"},
            {"hostname": "lb.example"},
        ]}},
    });
    assert_eq!(texts(&service.cluster_ips), ["10.96.0.11", "fd00::1"]);
    assert_eq!(texts(&service.external_ips), ["192.0.2.1"]);
    assert_eq!(texts(&service.load_balancer_ips), ["192.0.2.2", "192.0.2.3"]);
    assert_eq!(texts(&service.source_ranges), ["10.0.0.0/8"]);
    let ports: Vec<_> =
        service.ports.iter().map(|p| (&*p.name, p.protocol, p.port, p.node_port)).collect();
    assert_eq!(ports, [("", Protocol::Udp, 53, Some(30053)), ("b", Protocol::Tcp, 80, None)]);
    assert_eq!(service.internal_policy, TrafficPolicy::Cluster);
    assert_eq!(service.external_policy, TrafficPolicy::Local);
    assert_eq!((service.created, service.affinity_seconds), (60, Some(10_800)));
    assert_eq!(service.health_check_node_port, Some(31000));
}

#[test]
fn node_port_sources_are_open_when_blank_and_closed_when_malformed() {
    let read = |annotation: &str| {
        let service = json!({
            "metadata": {"annotations": {"sluice.io/nodeport-source-ranges": annotation}},
            "spec": {"clusterIP": "10.96.0.1"},
        });
        let Decoded { object, problems, .. } = decoded(Kind::Service, &service);
        let Some(Object::Service(service)) = object else { panic!("{object:?}") };
        (service.node_port_sources.map(|ranges| texts(&ranges).join(" ")), problems)
    };
    assert_eq!(read(" "), (None, Vec::new()));
    let tidy = Some("10.0.0.0/8 fd00::/8 192.0.2.1/32".into());
    assert_eq!(read("10.1.2.3/8,\r\n  FD00::/8, 192.0.2.1,\n"), (tidy, Vec::new()));

    for (annotation, cause) in [
        ("10.0.0.0/8,10.0.0.0/33".into(), "\"10.0.0.0/33\" is not a CIDR"),
        ("10.0.0.0/8 fd00::/8".into(), "\"10.0.0.0/8 fd00::/8\" is not a CIDR"),
        ("é".repeat(100_000), "éé\" is not a CIDR"),
        ("10.0.0.0/8,".repeat(257), "there are 257 ranges"),
    ] {
        let (ranges, problems) = read(&annotation);
        let [Problem { reason: "InvalidAnnotation", message, .. }] = &problems[..] else {
            panic!("{problems:?}")
        };
        assert!(message.contains(cause) && message.len() < 400, "{message}");
        assert_eq!(ranges.as_deref(), Some(""));
    }
}

#[test]
fn ignored_objects_are_no_problem() {
    let labelled = |label: &str| {
        json!({
            "metadata": {"labels": {label: "", "kubernetes.io/service-name": "web"}},
            "spec": {"clusterIP": "10.96.0.1"},
            "addressType": "IPv4",
        })
    };
    let named = json!({"labels": {"kubernetes.io/service-name": "web"}});
    for (kind, object) in [
        (Kind::Service, json!({"spec": {"clusterIP": "None"}})),
        (Kind::Service, json!({"spec": {"clusterIP": ""}})),
        (Kind::Service, json!({"spec": {"type": "ExternalName", "clusterIP": "10.96.0.1"}})),
        (Kind::Service, labelled("service.kubernetes.io/service-proxy-name")),
        (Kind::EndpointSlice, labelled("service.kubernetes.io/headless")),
        (Kind::EndpointSlice, json!({"metadata": named, "addressType": "FQDN"})),
        (Kind::EndpointSlice, json!({"addressType": "IPv4"})),
        (Kind::Pod, json!({"spec": {"nodeName": "node-1", "hostNetwork": true}})),
        (Kind::Pod, json!({"spec": {"nodeName": "node-1"}, "status": {"phase": "Succeeded"}})),
        (Kind::Pod, json!({"spec": {"nodeName": "node-2"}})),
        (Kind::Pod, json!({"spec": {}})),
    ] {
        let decoded = decoded(kind, &object);
        assert_eq!((decoded.object, decoded.problems), (None, vec![]), "{object}");
    }
    assert!(decoded(Kind::Service, &labelled("other")).object.is_some());
    assert!(decoded(Kind::EndpointSlice, &labelled("other")).object.is_some());
}

#[test]
fn slices_follow_kube_proxys_rules_for_nil() {
    let slice = converted!(EndpointSlice as Slice, {
        "metadata": {
            "labels": {"kubernetes.io/service-name": "web"},
            "annotations": {"endpoints.kubernetes.io/last-change-trigger-time": "1970-01-01T00:00:01.5Z"},
        },
        "addressType": "IPv4",
        "ports": [{"name": "", "port": 80}, {"port": 81}, {"name": "nil"}, {"name": "zero", "port": 0}],
        "endpoints": [
            {"addresses": ["10.0.0.1", "10.0.0.9"], "nodeName": "node-1", "conditions": {}},
            {"addresses": ["10.0.0.2"], "conditions": {"ready": false, "serving": null},
             "hints": {"forZones": [{"name": "a"}]}},
            {"addresses": null},
            {"addresses": ["fd00::1"]},
        ],
    });
    assert_eq!(slice.ports, [SlicePort { name: "".into(), protocol: Protocol::Tcp, port: 80 }]);
    let states: Vec<_> = (slice.endpoints.iter())
        .map(|e| {
            (e.addr.to_string(), e.local, e.ready, e.serving, e.terminating, e.hints.is_some())
        })
        .collect();
    assert_eq!(
        states,
        [
            ("10.0.0.1".into(), true, true, true, false, false),
            ("10.0.0.2".into(), false, false, true, false, true),
        ]
    );
    assert_eq!(
        slice.triggered.unwrap().duration_since(std::time::UNIX_EPOCH).unwrap().as_millis(),
        1500
    );
}

#[test]
fn a_bad_value_is_skipped_alone_and_a_bad_shape_keeps_its_name() {
    let metadata = json!({"namespace": "ns", "name": "web", "uid": "u", "resourceVersion": "7"});
    let spec = json!({"clusterIP": "10.96.0.1", "externalIPs": ["x", "192.0.2.1", "y"]});
    let partly = decoded(Kind::Service, &json!({"metadata": metadata, "spec": spec}));
    assert!(matches!(partly.object, Some(Object::Service(s)) if s.external_ips.len() == 1));
    assert!(partly.problems[0].message.contains("spec.externalIPs: \"x\""));

    let broken = decoded(Kind::Service, &json!({"spec": {"ports": 80}, "metadata": metadata}));
    assert_eq!((broken.name, &*broken.version, broken.object), (Name::new("ns", "web"), "7", None));
    assert_eq!(broken.problems[0].reason, "UndecodableObject");
}

#[test]
fn a_node_is_leaving_when_deleted_or_tainted() {
    let node = converted!(Node as Node, {
        "metadata": {"labels": {"topology.kubernetes.io/zone": "a"}},
        "spec": {"podCIDR": "10.244.1.0/24", "taints": [{"key": "other"}]},
        "status": {"addresses": [
            {"type": "Hostname", "address": "node-1"},
            {"type": "ExternalIP", "address": "192.0.2.1"},
            {"type": "InternalIP", "address": "10.0.0.1"},
        ]},
    });
    assert_eq!(
        [texts(&node.internal_ips), texts(&node.external_ips)],
        [["10.0.0.1"], ["192.0.2.1"]]
    );
    assert_eq!(texts(&node.pod_cidrs), ["10.244.1.0/24"]);
    assert_eq!((node.zone.as_deref(), node.leaving), (Some("a"), false));
    let taints = json!([{"key": "ToBeDeletedByClusterAutoscaler"}]);
    assert!(converted!(Node as Node, {"spec": {"taints": taints}}).leaving);
    assert!(
        converted!(Node as Node, {"metadata": {"deletionTimestamp": "2024-01-01T00:00:00Z"}})
            .leaving
    );
}

#[test]
fn a_pod_that_may_redirect_its_traffic_needs_the_packet_path() {
    let reason = |annotations: Value, mut spec: Value| {
        spec["nodeName"] = "node-1".into();
        converted!(Pod as Pod, {"metadata": {"annotations": annotations}, "spec": spec})
            .needs_packet_path
    };
    let adding = |name: &str| json!([{"securityContext": {"capabilities": {"add": [name]}}}]);
    assert_eq!(reason(json!({}), json!({"containers": adding("NET_BIND_SERVICE")})), None);
    for spec in [
        json!({"initContainers": adding("NET_ADMIN")}),
        json!({"containers": adding("ALL")}),
        json!({"ephemeralContainers": adding("CAP_NET_ADMIN")}),
        json!({"containers": [{"securityContext": {"privileged": true}}]}),
        json!({"runtimeClassName": "kata"}),
    ] {
        assert!(reason(json!({}), spec.clone()).is_some(), "{spec}");
    }
    for (key, value) in [
        ("sluice.io/socket-lb", "off"),
        ("sidecar.istio.io/status", "{\"containers\":[]}"),
        ("ambient.istio.io/redirection", "enabled"),
        ("linkerd.io/proxy-version", "stable"),
        ("consul.hashicorp.com/connect-inject-status", "injected"),
        ("kuma.io/sidecar-injected", "true"),
        ("k8s.v1.cni.cncf.io/networks", "storage"),
        ("k8s.v1.cni.cncf.io/network-status", r#"[{"name": "cbr0"}, {"name": "storage"}]"#),
    ] {
        assert!(reason(json!({key: value}), json!({})).is_some(), "{key}");
    }
    let one_network = json!({"k8s.v1.cni.cncf.io/network-status": r#"[{"name": "cbr0"}]"#});
    assert_eq!(reason(one_network, json!({})), None);
}

#[test]
fn a_static_pod_goes_by_its_hash() {
    let uid = |annotations: Value| {
        let metadata = json!({"uid": "own", "annotations": annotations});
        converted!(Pod as Pod, {"metadata": metadata, "spec": {"nodeName": "node-1"}}).uid
    };
    let (hash, mirror) = ("kubernetes.io/config.hash", "kubernetes.io/config.mirror");
    assert_eq!(&*uid(json!({hash: "abc", mirror: "abc"})), "abc");
    assert_eq!(&*uid(json!({hash: "abc"})), "own");
}
