//! The API's JSON, cut down to the fields that sluice reads. Strings borrow from the input.
//!
//! Hand-written because k8s-openapi's types allocate every field, and sluice needs only a few.

use std::{borrow::Cow, ops::Deref};

use serde::{Deserialize, Deserializer};

/// Borrowed unless it has escapes. A bare `Cow` inside an `Option` or a `Vec` never borrows.
#[derive(Default, Deserialize)]
pub struct Str<'a>(#[serde(borrow)] Cow<'a, str>);

impl Deref for Str<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// A value for which `null`, as Go writes an empty list, is the same as absent.
#[derive(Default)]
pub struct OrNull<T>(T);

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for OrNull<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Option::deserialize(deserializer)?.unwrap_or_default()))
    }
}

impl<T> Deref for OrNull<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

type Text<'a> = OrNull<Str<'a>>;
type List<T> = OrNull<Vec<T>>;

/// Declares structs whose fields may all be absent.
macro_rules! wire {
    ($($name:ident { $($(#[$rename:meta])? $field:ident: $type:ty,)* })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
        pub struct $name<'a> {
            $($(#[$rename])? pub $field: $type,)*
        }
    )*};
}

wire! {
    AnyObject {
        metadata: OrNull<Identity<'a>>,
    }
    Identity {
        name: Text<'a>,
        namespace: Text<'a>,
        uid: Text<'a>,
        resource_version: Text<'a>,
        #[serde(rename = "continue")]
        next_page: Text<'a>,
    }
    Status {
        code: u16,
        message: Text<'a>,
    }

    Table {
        kind: Text<'a>,
        metadata: OrNull<Identity<'a>>,
        rows: List<Row>,
    }

    Metadata {
        name: Text<'a>,
        namespace: Text<'a>,
        uid: Text<'a>,
        resource_version: Text<'a>,
        creation_timestamp: Text<'a>,
        deletion_timestamp: Option<Str<'a>>,
        labels: OrNull<Labels<'a>>,
        annotations: OrNull<Annotations<'a>>,
    }
    Labels {
        #[serde(rename = "service.kubernetes.io/service-proxy-name")]
        proxy_name: Option<Str<'a>>,
        #[serde(rename = "service.kubernetes.io/headless")]
        headless: Option<Str<'a>>,
        #[serde(rename = "kubernetes.io/service-name")]
        service_name: Text<'a>,
        #[serde(rename = "topology.kubernetes.io/zone")]
        zone: Text<'a>,
        #[serde(rename = "sluice.io/active")]
        active: Text<'a>,
        #[serde(rename = "istio.io/dataplane-mode")]
        istio_mode: Text<'a>,
    }
    Annotations {
        #[serde(rename = "endpoints.kubernetes.io/last-change-trigger-time")]
        triggered: Text<'a>,
        #[serde(rename = "kubernetes.io/config.hash")]
        config_hash: Option<Str<'a>>,
        #[serde(rename = "kubernetes.io/config.mirror")]
        config_mirror: Option<Str<'a>>,
        #[serde(rename = "sluice.io/socket-lb")]
        socket_lb: Option<Str<'a>>,
        #[serde(rename = "sluice.io/nodeport-source-ranges")]
        node_port_sources: Text<'a>,
        #[serde(rename = "sluice.io/forwarding")]
        forwarding: Text<'a>,
        #[serde(rename = "sluice.io/algorithm")]
        algorithm: Text<'a>,
        #[serde(rename = "sluice.io/outlier-detection")]
        outlier_detection: Text<'a>,
        #[serde(rename = "sidecar.istio.io/status")]
        istio_sidecar: Option<Str<'a>>,
        #[serde(rename = "ambient.istio.io/redirection")]
        istio_ambient: Option<Str<'a>>,
        #[serde(rename = "linkerd.io/proxy-version")]
        linkerd: Option<Str<'a>>,
        #[serde(rename = "consul.hashicorp.com/connect-inject-status")]
        consul: Option<Str<'a>>,
        #[serde(rename = "kuma.io/sidecar-injected")]
        kuma: Option<Str<'a>>,
        #[serde(rename = "k8s.v1.cni.cncf.io/networks")]
        networks: Option<Str<'a>>,
        #[serde(rename = "k8s.v1.cni.cncf.io/network-status")]
        network_status: Option<Str<'a>>,
    }

    Service {
        metadata: OrNull<Metadata<'a>>,
        spec: OrNull<ServiceSpec<'a>>,
        status: OrNull<ServiceStatus<'a>>,
    }
    ServiceSpec {
        r#type: Text<'a>,
        #[serde(rename = "clusterIP")]
        cluster_ip: Text<'a>,
        #[serde(rename = "clusterIPs")]
        cluster_ips: List<Str<'a>>,
        #[serde(rename = "externalIPs")]
        external_ips: List<Str<'a>>,
        ports: List<Port<'a>>,
        load_balancer_source_ranges: List<Str<'a>>,
        internal_traffic_policy: Text<'a>,
        external_traffic_policy: Text<'a>,
        session_affinity: Text<'a>,
        session_affinity_config: OrNull<AffinityConfig>,
        health_check_node_port: OrNull<i64>,
    }
    Port {
        name: Option<Str<'a>>,
        protocol: Text<'a>,
        port: OrNull<i64>,
        node_port: OrNull<i64>,
    }
    ServiceStatus {
        load_balancer: OrNull<LoadBalancer<'a>>,
    }
    LoadBalancer {
        ingress: List<Ingress<'a>>,
    }
    Ingress {
        ip: Text<'a>,
        ip_mode: Text<'a>,
    }

    Slice {
        metadata: OrNull<Metadata<'a>>,
        address_type: Text<'a>,
        ports: List<Port<'a>>,
        endpoints: List<Endpoint<'a>>,
    }
    Endpoint {
        addresses: List<Str<'a>>,
        node_name: Text<'a>,
        conditions: OrNull<Conditions>,
        hints: OrNull<Hints<'a>>,
    }
    Hints {
        for_nodes: List<Named<'a>>,
        for_zones: List<Named<'a>>,
    }
    Named {
        name: Text<'a>,
    }

    Node {
        metadata: OrNull<Metadata<'a>>,
        spec: OrNull<NodeSpec<'a>>,
        status: OrNull<NodeStatus<'a>>,
    }
    NodeSpec {
        #[serde(rename = "podCIDR")]
        pod_cidr: Text<'a>,
        #[serde(rename = "podCIDRs")]
        pod_cidrs: List<Str<'a>>,
        taints: List<Taint<'a>>,
    }
    Taint {
        key: Text<'a>,
    }
    NodeStatus {
        addresses: List<NodeAddress<'a>>,
    }
    NodeAddress {
        r#type: Text<'a>,
        address: Text<'a>,
    }

    Pod {
        metadata: OrNull<Metadata<'a>>,
        spec: OrNull<PodSpec<'a>>,
        status: OrNull<PodStatus<'a>>,
    }
    PodSpec {
        node_name: Text<'a>,
        host_network: OrNull<bool>,
        runtime_class_name: Text<'a>,
        containers: List<Container<'a>>,
        init_containers: List<Container<'a>>,
        ephemeral_containers: List<Container<'a>>,
    }
    Container {
        name: Text<'a>,
        security_context: OrNull<SecurityContext<'a>>,
    }
    SecurityContext {
        privileged: OrNull<bool>,
        capabilities: OrNull<Capabilities<'a>>,
    }
    Capabilities {
        add: List<Str<'a>>,
    }
    PodStatus {
        phase: Text<'a>,
        #[serde(rename = "podIP")]
        pod_ip: Text<'a>,
        #[serde(rename = "podIPs")]
        pod_ips: List<PodIp<'a>>,
    }
    PodIp {
        ip: Text<'a>,
    }

    ServiceCidr {
        metadata: OrNull<Metadata<'a>>,
        spec: OrNull<ServiceCidrSpec<'a>>,
    }
    ServiceCidrSpec {
        cidrs: List<Str<'a>>,
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AffinityConfig {
    #[serde(rename = "clientIP")]
    pub client_ip: OrNull<ClientIp>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientIp {
    pub timeout_seconds: Option<u32>,
}

#[derive(Default, Deserialize)]
pub struct Conditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Row {
    pub cells: List<serde_json::Value>,
}

#[derive(Deserialize)]
pub struct WatchEvent<'a> {
    pub r#type: &'a str,
    #[serde(borrow)]
    pub object: &'a serde_json::value::RawValue,
}
