//! `healthCheckNodePort`: tells a load balancer whether this node has endpoints for a Service.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
};

use hyper::{Response, http::request::Parts};
use serde_json::json;

use super::{
    connections::Connections,
    health::Health,
    listener::{Listener, Wildcard},
    response::{JSON, respond},
};
use crate::{
    model::{Family, Kind, Name, Problem},
    sync::lock,
    telemetry::report::Reporter,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthCheck {
    /// The Service's UID, for the Warning event if the port is in use.
    pub uid: Arc<str>,
    pub port: u16,
    /// Distinct ready local endpoint addresses, for each family that the Service has.
    pub local_endpoints: BTreeMap<Family, usize>,
}

pub struct HealthCheckPorts {
    addresses: Vec<IpAddr>,
    services: HashMap<Name, Served>,
    health: Health,
    reporter: Reporter,
    connections: Connections,
}

#[derive(Default)]
struct Served {
    check: Arc<Mutex<HealthCheck>>,
    listeners: HashMap<SocketAddr, Listener>,
}

impl HealthCheckPorts {
    /// Listens nowhere until [`Self::set_addresses`].
    pub fn new(health: Health, reporter: Reporter) -> Self {
        let ((addresses, services), connections) =
            (Default::default(), Connections::new(health.drain()));
        Self { addresses, services, health, reporter, connections }
    }

    pub fn set(&mut self, service: &Name, check: Option<HealthCheck>) {
        let served = self.services.remove(service);
        if let Some(check) = check {
            let served = served.unwrap_or_default();
            *lock(&served.check) = check;
            self.listen(service.clone(), served);
        }
    }

    /// The addresses that serve NodePorts. `0.0.0.0` and `::` each stand for a whole family.
    pub fn set_addresses(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.addresses = addresses.into_iter().collect();
        for (service, served) in std::mem::take(&mut self.services) {
            self.listen(service, served);
        }
    }

    fn listen(&mut self, service: Name, mut served: Served) {
        let check = lock(&served.check).clone();
        let wanted: Vec<_> = (self.addresses.iter())
            .filter(|addr| check.local_endpoints.contains_key(&Family::of(**addr)))
            .map(|addr| SocketAddr::new(*addr, check.port))
            .collect();
        served.listeners.retain(|addr, _| wanted.contains(addr));
        for addr in wanted {
            served
                .listeners
                .entry(addr)
                .or_insert_with(|| self.open(addr, &service, &served.check));
        }
        self.services.insert(service, served);
    }

    fn open(&self, addr: SocketAddr, service: &Name, check: &Arc<Mutex<HealthCheck>>) -> Listener {
        let handler = {
            let (service, check, health) = (service.clone(), check.clone(), self.health.clone());
            Arc::new(move |_: &Parts| {
                let count = lock(&check).local_endpoints.get(&Family::of(addr.ip())).copied();
                answer(&service, count.unwrap_or(0), health.is_fit())
            })
        };
        let mut listener = Listener::new(addr, Wildcard::OwnFamily);
        listener.start(handler, self.connections.clone(), &self.reporter, |error| Problem {
            kind: Kind::Service,
            name: service.clone(),
            uid: lock(check).uid.clone(),
            reason: "FailedToStartServiceHealthcheck",
            message: format!(
                "cannot listen on healthCheckNodePort {addr}: {error}; free the port on that node"
            ),
        });
        listener
    }
}

fn answer(service: &Name, count: usize, healthy: bool) -> Response<String> {
    let (namespace, name) = (json!(service.namespace), json!(service.name));
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\
         \t\"localEndpoints\": {count},\n\t\"serviceProxyHealthy\": {healthy}\n}}"
    );
    let mut response = respond(count > 0 && healthy, JSON, body);
    response.headers_mut().insert("x-load-balancing-endpoint-weight", count.into());
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_is_kube_proxys() {
        let web = Name::new("ns", "web");
        let response = answer(&web, 2, true);
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["X-Load-Balancing-Endpoint-Weight"], "2");
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(response.body()).unwrap(),
            json!({
                "service": {"namespace": "ns", "name": "web"},
                "localEndpoints": 2,
                "serviceProxyHealthy": true,
            })
        );
        assert_eq!(answer(&web, 0, true).status(), 503);
        assert_eq!(answer(&web, 2, false).status(), 503);
    }
}
