//! Services. Addresses and node ports are chosen here, so that they need no API server.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::{Endpoint, NAMESPACE, Slice, merge};
use crate::address::{SERVICES, VIRTUAL};
use crate::{Addresses, Dial, ECHO_PORT, Family, Host, Protocol, Target};

/// Hands out a range's numbers in turn, so that one cluster does not reuse the last one's.
struct Numbers(AtomicU32, std::ops::Range<u32>);

impl Numbers {
    fn next(&self) -> u32 {
        self.1.start + self.0.fetch_add(1, Ordering::Relaxed) % (self.1.end - self.1.start)
    }
}

/// Scenarios may use host numbers and node ports above these ranges as they like.
static CLUSTER_IPS: Numbers = Numbers(AtomicU32::new(0), 257..60_000);
static NODE_PORTS: Numbers = Numbers(AtomicU32::new(0), 30_000..32_700);
static VIRTUAL_IPS: Numbers = Numbers(AtomicU32::new(0), 1..200);

#[derive(Clone, Debug)]
pub struct Port {
    pub name: String,
    pub protocol: Protocol,
    pub number: u16,
    pub target: u16,
    pub node_port: u16,
}

impl Port {
    pub fn new(protocol: Protocol, number: u16, target: u16) -> Self {
        let name = format!("{}-{number}", protocol.name().to_lowercase());
        Self { name, protocol, number, target, node_port: NODE_PORTS.next() as u16 }
    }

    /// A TCP and a UDP port with the same numbers.
    pub fn pair(number: u16, target: u16) -> [Self; 2] {
        let mut pair = Protocol::COMMON.map(|protocol| Self::new(protocol, number, target));
        pair[1].node_port = pair[0].node_port;
        pair
    }
}

/// A Service and its slices. Change it with the methods, then hand it to `Cluster::apply`.
#[derive(Clone, Debug)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    pub cluster_ips: Addresses,
    pub external_ips: Option<Addresses>,
    pub balancer_ips: Option<Addresses>,
    pub ports: Vec<Port>,
    pub health_port: u16,
    families: Vec<Family>,
    slices: Vec<Slice>,
    patches: Vec<Value>,
}

impl Service {
    /// A dual-stack ClusterIP Service, from TCP and UDP port 80 to [`ECHO_PORT`], with no slices.
    pub fn new(name: &str) -> Self {
        Self {
            namespace: NAMESPACE.into(),
            name: name.into(),
            cluster_ips: SERVICES.host(CLUSTER_IPS.next()),
            external_ips: None,
            balancer_ips: None,
            ports: Port::pair(80, ECHO_PORT).into(),
            health_port: NODE_PORTS.next() as u16,
            families: Family::ALL.into(),
            slices: Vec::new(),
            patches: Vec::new(),
        }
    }

    /// Merges fields into the Service's JSON; null removes one.
    pub fn patch(mut self, patch: Value) -> Self {
        self.patches.push(patch);
        self
    }

    pub fn spec(self, fields: Value) -> Self {
        self.patch(json!({"spec": fields}))
    }

    /// Sets the annotation `sluice.io/NAME`, or with null removes it.
    pub fn annotate(self, name: &str, value: impl Into<Value>) -> Self {
        self.patch(
            json!({"metadata": {"annotations": {format!("sluice.io/{name}"): value.into()}}}),
        )
    }

    pub fn with_node_ports(self) -> Self {
        self.spec(json!({"type": "NodePort"}))
    }

    /// A LoadBalancer whose ingress is only a hostname.
    pub fn with_balancer_hostname(self) -> Self {
        self.with_ingress(json!([{"hostname": "balancer.example"}]))
    }

    /// A LoadBalancer with IPs that are on no interface.
    pub fn with_balancer(self) -> Self {
        self.with_balancer_at(VIRTUAL.host(VIRTUAL_IPS.next()), "VIP")
    }

    pub fn with_balancer_at(mut self, ips: Addresses, mode: &str) -> Self {
        self.balancer_ips = Some(ips);
        self.with_ingress(json!(ips.both().map(|ip| json!({"ip": ip, "ipMode": mode}))))
    }

    fn with_ingress(self, ingress: Value) -> Self {
        self.spec(json!({"type": "LoadBalancer"}))
            .patch(json!({"status": {"loadBalancer": {"ingress": ingress}}}))
    }

    pub fn with_external_ips(mut self, ips: Addresses) -> Self {
        self.external_ips = Some(ips);
        self.spec(json!({"externalIPs": ips.both()}))
    }

    /// A LoadBalancer with externalIPs too: every kind of frontend at once.
    pub fn with_every_frontend(self) -> Self {
        self.with_balancer().with_external_ips(VIRTUAL.host(VIRTUAL_IPS.next()))
    }

    /// `Cluster` or `Local`.
    pub fn external_policy(self, policy: &str) -> Self {
        self.spec(json!({"externalTrafficPolicy": policy}))
    }

    /// `Cluster` or `Local`.
    pub fn internal_policy(self, policy: &str) -> Self {
        self.spec(json!({"internalTrafficPolicy": policy}))
    }

    /// ClientIP affinity with this timeout in seconds, or none.
    pub fn affinity(self, timeout: Option<u32>) -> Self {
        self.spec(json!({
            "sessionAffinity": timeout.map_or("None", |_| "ClientIP"),
            "sessionAffinityConfig": timeout.map(|t| json!({"clientIP": {"timeoutSeconds": t}})),
        }))
    }

    /// Leaves out the ClusterIPs, as headless and ExternalName Services do.
    pub fn without_addresses(self) -> Self {
        self.spec(json!({"clusterIP": null, "clusterIPs": null, "ipFamilies": null, "ipFamilyPolicy": null}))
    }

    pub fn single_stack(mut self, family: Family) -> Self {
        self.families = vec![family];
        self
    }

    pub fn ports(mut self, ports: impl IntoIterator<Item = Port>) -> Self {
        self.ports = ports.into_iter().collect();
        self
    }

    /// Replaces the slices with one that lists these hosts as ready.
    pub fn backends(self, hosts: &[&Host]) -> Self {
        self.endpoints(hosts.iter().map(|host| host.endpoint()))
    }

    /// Replaces the slices with one that lists these endpoints.
    pub fn endpoints(self, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        self.slices([Slice::new("main", endpoints)])
    }

    pub fn slices(mut self, slices: impl IntoIterator<Item = Slice>) -> Self {
        self.slices = slices.into_iter().collect();
        self
    }

    pub fn cluster_ip(&self) -> Target {
        self.target(self.cluster_ips, |port| port.number)
    }

    pub fn node_port(&self, node: &Host) -> Target {
        self.node_port_at(node.addresses)
    }

    pub fn node_port_at(&self, addresses: Addresses) -> Target {
        self.target(addresses, |port| port.node_port)
    }

    #[track_caller]
    pub fn external_ip(&self) -> Target {
        self.target(self.external_ips.expect("the Service has no externalIPs"), |port| port.number)
    }

    #[track_caller]
    pub fn balancer_ip(&self) -> Target {
        self.target(self.balancer_ips.expect("the Service has no balancer IP"), |port| port.number)
    }

    /// The node port on `node`, the externalIP and the balancer IP.
    #[track_caller]
    pub fn external_frontends(&self, node: &Host) -> Target {
        self.node_port(node) + self.external_ip() + self.balancer_ip()
    }

    fn target(&self, ips: Addresses, number: fn(&Port) -> u16) -> Target {
        let dials = |&family| {
            self.ports.iter().map(move |port| Dial::new(port.protocol, ips[family], number(port)))
        };
        self.families.iter().flat_map(dials).collect()
    }

    /// The slices, and last the Service.
    pub fn objects(&self) -> Vec<Value> {
        let slices = self
            .slices
            .iter()
            .flat_map(|slice| self.families.iter().map(move |&family| slice.json(self, family)));
        slices.chain([self.json()]).collect()
    }

    pub fn json(&self) -> Value {
        let cluster_ips = Vec::from_iter(self.families.iter().map(|&f| self.cluster_ips[f]));
        let mut service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"namespace": self.namespace, "name": self.name},
            "spec": {
                "type": "ClusterIP",
                "clusterIP": cluster_ips[0],
                "clusterIPs": cluster_ips,
                "ipFamilies": Vec::from_iter(self.families.iter().map(|family| family.name())),
                "ipFamilyPolicy": if cluster_ips.len() == 1 { "SingleStack" } else { "RequireDualStack" },
            },
        });
        self.patches.iter().for_each(|patch| merge(&mut service, patch));

        let spec = &mut service["spec"];
        let balanced = spec["type"] == "LoadBalancer";
        if balanced && spec["externalTrafficPolicy"] == "Local" {
            spec["healthCheckNodePort"] = json!(self.health_port);
        }
        let node_ports = spec["type"] == "NodePort"
            || (balanced && spec["allocateLoadBalancerNodePorts"] != false);
        spec["ports"] = Value::from_iter(self.ports.iter().map(|port| {
            let mut fields = json!({
                "name": port.name,
                "protocol": port.protocol.name(),
                "port": port.number,
                "targetPort": port.target,
            });
            merge(&mut fields, &json!({"nodePort": node_ports.then_some(port.node_port)}));
            fields
        }));
        service
    }
}
