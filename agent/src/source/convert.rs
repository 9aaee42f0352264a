//! Turns one object's JSON into the model. Kubernetes' types end here.

use std::{collections::HashSet, hash::Hash, net::IpAddr, sync::Arc, time::SystemTime};

use anyhow::{Result, anyhow, ensure};
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;

use super::wire;
use crate::{
    config::parse,
    model::{
        BalancerWishes, Endpoint, Family, Hints, Kind, Name, Node, NodeId, Object, Pod, Problem,
        Protocol, Service, ServiceCidr, ServicePort, Slice, SlicePort, TrafficPolicy,
    },
};

/// Which objects this node cares about.
#[derive(Clone, Debug)]
pub struct Scope {
    pub node: Arc<str>,
    pub all_pods: bool,
    /// Whether [`Decoded::node_names`] is wanted. The agent only asks whether an endpoint is local.
    pub node_names: bool,
}

const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;
/// In one annotation. Even if every NodePort has this many, they fit the `sources` map.
const MOST_SOURCE_RANGES: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Decoded {
    pub name: Name,
    pub version: String,
    /// `None` for an object that sluice ignores.
    pub object: Option<Object>,
    pub problems: Vec<Problem>,
    /// The `nodeName` of each of a slice's endpoints that has one.
    pub node_names: Box<[(IpAddr, Arc<str>)]>,
}

/// Like [`decode`], but an object of the wrong shape is ignored and becomes a problem.
pub fn decode_or_skip(kind: Kind, json: &[u8], scope: &Scope) -> Decoded {
    decode(kind, json, scope).unwrap_or_else(|error| {
        let any: wire::AnyObject = serde_json::from_slice(json).unwrap_or_default();
        let name = Name::new(&any.metadata.namespace, &any.metadata.name);
        let problem = Problem {
            kind,
            name: name.clone(),
            uid: (**any.metadata.uid).into(),
            reason: "UndecodableObject",
            message: format!("sluice ignores it until it is corrected: {error}"),
        };
        let version = any.metadata.resource_version.to_string();
        Decoded { name, version, object: None, problems: vec![problem], node_names: Box::default() }
    })
}

pub fn decode(kind: Kind, json: &[u8], scope: &Scope) -> Result<Decoded> {
    // Checking the text once spares the parser a check of each string.
    let json = str::from_utf8(json)?;
    let mut fields =
        Fields { scope, skipped: Vec::new(), bad_annotations: Vec::new(), node_names: Vec::new() };
    macro_rules! decode_as {
        ($wire:ident, $convert:ident) => {{
            let object: wire::$wire = serde_json::from_str(json).map_err(without_position)?;
            let converted = fields.$convert(&object).map(Object::$wire);
            (object.metadata, converted)
        }};
    }
    let (metadata, object) = match kind {
        Kind::Service => decode_as!(Service, service),
        Kind::EndpointSlice => decode_as!(Slice, slice),
        Kind::Node => decode_as!(Node, node),
        Kind::Pod => decode_as!(Pod, pod),
        Kind::ServiceCidr => decode_as!(ServiceCidr, service_cidr),
    };
    let name = Name::new(&metadata.namespace, &metadata.name);
    let skipped = fields.summary().map(|message| ("InvalidField", message));
    let annotations =
        fields.bad_annotations.into_iter().map(|message| ("InvalidAnnotation", message));
    let complaints = skipped.into_iter().chain(annotations);
    let problems = Vec::from_iter(complaints.map(|(reason, message)| Problem {
        kind,
        name: name.clone(),
        uid: (**metadata.uid).into(),
        reason,
        message,
    }));
    let (version, node_names) = (metadata.resource_version.to_string(), fields.node_names.into());
    Ok(Decoded { name, version, object, problems, node_names })
}

/// Removes the line and column from the error: they refer to JSON that the user never sees.
fn without_position(error: serde_json::Error) -> anyhow::Error {
    let text = error.to_string();
    anyhow!("{}", text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause))
}

/// Converts fields, and notes each value that it has to skip.
struct Fields<'a> {
    scope: &'a Scope,
    skipped: Vec<String>,
    bad_annotations: Vec<String>,
    node_names: Vec<(IpAddr, Arc<str>)>,
}

impl Fields<'_> {
    fn summary(&self) -> Option<String> {
        let first = self.skipped.first()?;
        Some(match self.skipped.len() - 1 {
            0 => format!("{first}; sluice skips that value until it is corrected"),
            more => {
                format!("{first}; sluice skips that value and {more} more until they are corrected")
            }
        })
    }

    fn check<T>(&mut self, field: &str, value: Result<T>) -> Option<T> {
        value.map_err(|error| self.skipped.push(format!("{field}: {error}"))).ok()
    }

    /// Parses each value that is not empty, and drops repeats.
    fn each<'t, T: Copy + Eq + Hash>(
        &mut self,
        field: &str,
        texts: impl IntoIterator<Item = &'t str>,
        parse: fn(&str) -> Result<T>,
    ) -> Vec<T> {
        let (mut values, mut seen) = (Vec::new(), HashSet::new());
        for text in texts.into_iter().filter(|text| !text.is_empty()) {
            let value = self.check(field, parse(text));
            // Most lists have one item, and need no set.
            values.extend(value.filter(|&value| {
                values.first().is_none_or(|&first| first != value && seen.insert(value))
            }));
        }
        values.shrink_to_fit();
        values
    }

    /// Returns `None` for port 0, which the API uses for "unset".
    fn port(&mut self, field: &str, number: i64) -> Option<u16> {
        let port = u16::try_from(number).map_err(|_| anyhow!("{number} is not a port"));
        self.check(field, port).filter(|port| *port != 0)
    }

    fn protocol(&mut self, name: &str) -> Option<Protocol> {
        let protocol = match name {
            "" | "TCP" => Ok(Protocol::Tcp),
            "UDP" => Ok(Protocol::Udp),
            "SCTP" => Ok(Protocol::Sctp),
            _ => Err(anyhow!("{name:?} is not TCP, UDP or SCTP")),
        };
        self.check("ports.protocol", protocol)
    }

    fn service(&mut self, service: &wire::Service) -> Option<Service> {
        let wire::Service { metadata, spec, status } = service;
        let cluster_ips = plural_or(texts(&spec.cluster_ips), &spec.cluster_ip);
        if is_ignored(metadata) || &**spec.r#type == "ExternalName" || cluster_ips.contains(&"None")
        {
            return None;
        }
        let mut cluster_ips = self.each("spec.clusterIPs", cluster_ips, parse::ip);
        cluster_ips.dedup_by_key(|addr| Family::of(*addr));
        cluster_ips.truncate(Family::ALL.len());
        if cluster_ips.is_empty() {
            return None;
        }

        let ports = spec.ports.iter().filter_map(|port| {
            Some(ServicePort {
                name: port.name.as_deref().unwrap_or_default().into(),
                protocol: self.protocol(&port.protocol)?,
                port: self.port("spec.ports.port", *port.port)?,
                node_port: self.port("spec.ports.nodePort", *port.node_port),
            })
        });
        let ports = exact(ports, spec.ports.len());
        let ingress = status.load_balancer.ingress.iter();
        let vips = ingress.filter(|lb| matches!(&**lb.ip_mode, "" | "VIP")).map(|lb| &**lb.ip);
        let ranges = texts(&spec.load_balancer_source_ranges);
        let external_policy = policy(&spec.external_traffic_policy);
        let checked = &**spec.r#type == "LoadBalancer" && external_policy == TrafficPolicy::Local;
        let timeout = spec.session_affinity_config.client_ip.timeout_seconds;
        Some(Service {
            uid: (**metadata.uid).into(),
            created: timestamp(&metadata.creation_timestamp).map_or(0, Timestamp::as_second),
            cluster_ips,
            ports,
            external_ips: self.each("spec.externalIPs", texts(&spec.external_ips), parse::ip),
            load_balancer_ips: self.each("status.loadBalancer.ingress.ip", vips, parse::ip),
            source_ranges: self.each("spec.loadBalancerSourceRanges", ranges, parse::cidr),
            node_port_sources: self.node_port_sources(&metadata.annotations.node_port_sources),
            internal_policy: policy(&spec.internal_traffic_policy),
            external_policy,
            affinity_seconds: (&**spec.session_affinity == "ClientIP").then(|| {
                timeout.filter(|seconds| *seconds != 0).unwrap_or(DEFAULT_AFFINITY_SECONDS)
            }),
            health_check_node_port: self
                .port("spec.healthCheckNodePort", *spec.health_check_node_port)
                .filter(|_| checked),
            balancer: self.balancer(&metadata.annotations),
        })
    }

    fn balancer(&mut self, given: &wire::Annotations) -> BalancerWishes {
        BalancerWishes {
            forwarding: self.annotation("forwarding", &given.forwarding, parse::word),
            algorithm: self.annotation("algorithm", &given.algorithm, parse::word),
            outlier_detection: self.annotation(
                "outlier-detection",
                &given.outlier_detection,
                parse::boolean,
            ),
        }
    }

    /// `None` if it is blank or bad.
    fn annotation<T>(&mut self, name: &str, text: &str, parse: fn(&str) -> Result<T>) -> Option<T> {
        const MOST_QUOTED: usize = 64;
        let text = Some(text.trim()).filter(|text| !text.is_empty())?;
        let complain = |error| {
            let message = format!(
                "in the annotation sluice.io/{name}, {error}; the default applies until it is corrected"
            );
            self.bad_annotations.push(message);
        };
        parse(&text[..text.floor_char_boundary(MOST_QUOTED)]).map_err(complain).ok()
    }

    /// A malformed annotation admits nobody, since its author meant to keep somebody out.
    fn node_port_sources(&mut self, annotation: &str) -> Option<Box<[IpNet]>> {
        match source_ranges(annotation) {
            Ok(ranges) => (!ranges.is_empty()).then(|| ranges.into()),
            Err(error) => {
                self.bad_annotations.push(format!(
                    "its NodePorts are closed, because in the annotation sluice.io/nodeport-source-ranges {error}; \
                     list at most {MOST_SOURCE_RANGES} CIDRs there, separated by commas"
                ));
                Some(Box::default())
            }
        }
    }

    fn slice(&mut self, slice: &wire::Slice) -> Option<Slice> {
        let service = &**slice.metadata.labels.service_name;
        if is_ignored(&slice.metadata) || service.is_empty() {
            return None;
        }
        let family = match &**slice.address_type {
            "IPv4" => Family::V4,
            "IPv6" => Family::V6,
            "FQDN" => return None,
            other => self.check("addressType", Err(anyhow!("{other:?} is not IPv4 or IPv6")))?,
        };
        let ports = slice.ports.iter().filter_map(|port| {
            Some(SlicePort {
                name: port.name.as_deref()?.into(),
                protocol: self.protocol(&port.protocol)?,
                port: self.port("ports.port", *port.port)?,
            })
        });
        let ports = exact(ports, slice.ports.len());
        let endpoints =
            slice.endpoints.iter().filter_map(|endpoint| self.endpoint(endpoint, family));
        Some(Slice {
            service: service.into(),
            family,
            ports,
            endpoints: exact(endpoints, slice.endpoints.len()),
            triggered: timestamp(&slice.metadata.annotations.triggered).map(SystemTime::from),
        })
    }

    fn endpoint(&mut self, endpoint: &wire::Endpoint, family: Family) -> Option<Endpoint> {
        let addr = parse::ip(endpoint.addresses.first()?).and_then(|addr| {
            ensure!(Family::of(addr) == family, "{addr} is not an {family} address");
            Ok(addr)
        });
        let names = |hints: &[wire::Named]| hints.iter().map(|hint| (**hint.name).into()).collect();
        let hints = &endpoint.hints;
        let hints = Hints { nodes: names(&hints.for_nodes), zones: names(&hints.for_zones) };
        let addr = self.check("endpoints.addresses", addr)?;
        if self.scope.node_names && !endpoint.node_name.is_empty() {
            self.node_names.push((addr, (**endpoint.node_name).into()));
        }
        Some(Endpoint {
            addr,
            local: **endpoint.node_name == *self.scope.node,
            node: NodeId::of(&endpoint.node_name),
            ready: endpoint.conditions.ready.unwrap_or(true),
            serving: endpoint.conditions.serving.unwrap_or(true),
            terminating: endpoint.conditions.terminating.unwrap_or(false),
            hints: (hints != Hints::default()).then(|| Box::new(hints)),
        })
    }

    fn node(&mut self, node: &wire::Node) -> Option<Node> {
        let wire::Node { metadata, spec, status } = node;
        let mut addresses = |of_type: &str| -> Vec<IpAddr> {
            let matching = status.addresses.iter().filter(|entry| &**entry.r#type == of_type);
            self.each("status.addresses", matching.map(|entry| &**entry.address), parse::ip)
        };
        let (internal_ips, external_ips) = (addresses("InternalIP"), addresses("ExternalIP"));
        let pod_cidrs = plural_or(texts(&spec.pod_cidrs), &spec.pod_cidr);
        Some(Node {
            uid: (**metadata.uid).into(),
            internal_ips,
            external_ips,
            pod_cidrs: self.each("spec.podCIDRs", pod_cidrs, parse::cidr),
            zone: Some(&**metadata.labels.zone).filter(|zone| !zone.is_empty()).map(Box::from),
            is_labelled_active: &**metadata.labels.active == "true",
            leaving: metadata.deletion_timestamp.is_some()
                || spec.taints.iter().any(|taint| &**taint.key == "ToBeDeletedByClusterAutoscaler"),
        })
    }

    fn pod(&mut self, pod: &wire::Pod) -> Option<Pod> {
        let wire::Pod { metadata, spec, status } = pod;
        let node = &**spec.node_name;
        let in_scope = *node == *self.scope.node || (self.scope.all_pods && !node.is_empty());
        if !in_scope || *spec.host_network || matches!(&**status.phase, "Succeeded" | "Failed") {
            return None;
        }
        // The kubelet names a static pod's cgroup after its hash, not after its mirror's UID.
        let annotations = &metadata.annotations;
        let hash = annotations.config_mirror.as_ref().and(annotations.config_hash.as_deref());
        let ips = plural_or(status.pod_ips.iter().map(|entry| &**entry.ip), &status.pod_ip);
        Some(Pod {
            uid: hash.unwrap_or(&metadata.uid).into(),
            node: node.into(),
            ips: self.each("status.podIPs", ips, parse::ip),
            needs_packet_path: needs_packet_path(pod),
        })
    }

    fn service_cidr(&mut self, object: &wire::ServiceCidr) -> Option<ServiceCidr> {
        Some(ServiceCidr { cidrs: self.each("spec.cidrs", texts(&object.spec.cidrs), parse::cidr) })
    }
}

fn source_ranges(annotation: &str) -> Result<Vec<IpNet>> {
    // An annotation can be far longer than an event, so only the start of a bad item is quoted.
    let cidr = |item: &str| {
        parse::cidr(item).map_err(|_| anyhow!("{:?} is not a CIDR", format!("{item:.64}")))
    };
    let ranges = parse::list(cidr)(annotation)?.0;
    ensure!(ranges.len() <= MOST_SOURCE_RANGES, "there are {} ranges", ranges.len());
    Ok(ranges)
}

fn needs_packet_path(pod: &wire::Pod) -> Option<&'static str> {
    let (spec, marks) = (&pod.spec, &pod.metadata.annotations);
    let containers =
        || spec.containers.iter().chain(&*spec.init_containers).chain(&*spec.ephemeral_containers);
    let named = |name: &str| containers().any(|container| &**container.name == name);
    let grants_net_admin = |capability: &wire::Str| {
        matches!(capability.to_uppercase().trim_start_matches("CAP_"), "NET_ADMIN" | "ALL")
    };
    // A mistyped value also opts out of socket translation, because tc translation works for every pod.
    let opts_out = |value: &str| {
        !value.eq_ignore_ascii_case("auto") && !parse::boolean(value).unwrap_or(false)
    };
    let ambient = marks.istio_ambient.as_deref().is_some_and(|value| value != "disabled")
        || &**pod.metadata.labels.istio_mode == "ambient";
    // Such a pod routes by the address that it dials, and a backend's may lead out of another interface.
    // Multus also attaches networks that a pod did not ask for, and lists them all in the status.
    let attached = |status| serde_json::from_str::<Vec<serde::de::IgnoredAny>>(status).ok();
    let has_networks = marks.networks.as_deref().is_some_and(|list| !list.trim().is_empty())
        || marks.network_status.as_deref().and_then(attached).is_some_and(|all| all.len() > 1);
    [
        (
            marks.socket_lb.as_deref().is_some_and(opts_out),
            "its sluice.io/socket-lb annotation opts out",
        ),
        (!spec.runtime_class_name.is_empty(), "it has a runtime class"),
        (containers().any(|c| *c.security_context.privileged), "a container is privileged"),
        (
            containers().any(|c| c.security_context.capabilities.add.iter().any(grants_net_admin)),
            "a container has NET_ADMIN",
        ),
        (marks.istio_sidecar.is_some() || named("istio-proxy"), "it has an Istio sidecar"),
        (ambient, "it is in an Istio ambient mesh"),
        (marks.linkerd.is_some() || named("linkerd-proxy"), "it is in a Linkerd mesh"),
        (marks.consul.is_some(), "it is in a Consul mesh"),
        (marks.kuma.is_some() || named("kuma-sidecar"), "it is in a Kuma mesh"),
        (has_networks, Pod::NETWORKS),
    ]
    .into_iter()
    .find_map(|(applies, reason)| applies.then_some(reason))
}

fn is_ignored(metadata: &wire::Metadata) -> bool {
    metadata.labels.proxy_name.is_some() || metadata.labels.headless.is_some()
}

fn policy(name: &str) -> TrafficPolicy {
    if name == "Local" { TrafficPolicy::Local } else { TrafficPolicy::Cluster }
}

fn timestamp(text: &str) -> Option<Timestamp> {
    (!text.is_empty()).then(|| text.parse().ok())?
}

fn texts<'t>(list: &'t [wire::Str]) -> impl Iterator<Item = &'t str> {
    list.iter().map(|text| &**text)
}

/// The dual-stack field, such as `clusterIPs`, or else the older single one, such as `clusterIP`.
fn plural_or<'t>(plural: impl Iterator<Item = &'t str>, singular: &'t str) -> Vec<&'t str> {
    let plural: Vec<_> = plural.collect();
    if plural.is_empty() { vec![singular] } else { plural }
}

/// Collects without spare capacity, since the agent keeps these vectors for a long time.
fn exact<T>(items: impl Iterator<Item = T>, at_most: usize) -> Vec<T> {
    let mut collected = Vec::with_capacity(at_most);
    collected.extend(items);
    collected
}
