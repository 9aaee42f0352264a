//! The ports that the agent listens on: health, metrics, probes and Services' health checks.

mod connections;
mod drain;
mod health;
mod health_check;
pub mod inherited;
mod listener;
mod response;

use std::sync::Arc;

use ::http::{StatusCode, header::ACCEPT};
use anyhow::{Context, Result};
use connections::{Connections, Handler};
pub use health::{Health, Trouble};
pub use health_check::{HealthCheck, HealthCheckPorts};
pub use listener::Listener;
use listener::Wildcard;
use response::{JSON, TEXT, respond};

use crate::{
    config::Settings,
    telemetry::{metrics::Format, report::Reporter},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    /// `/healthz`, `/livez` and `/readyz`, on kube-proxy's port 10256.
    Healthz,
    /// `/metrics`, `/healthz`, `/proxyMode` and `/configz`, on kube-proxy's port 10249.
    Metrics,
    /// `/livez` and `/readyz`, on a port that no kube-proxy holds.
    Probe,
}

/// Serves a port until the listener is dropped. `None` means that the settings turn it off.
///
/// A port that is taken is retried, unless `--bind-address-hard-fail` makes that an error.
pub fn serve(
    port: Port,
    settings: &Settings,
    health: &Health,
    reporter: &Reporter,
) -> Result<Option<Listener>> {
    let (addr, flag) = match port {
        Port::Healthz => (settings.healthz_bind_address, "--healthz-bind-address"),
        Port::Metrics => (settings.metrics_bind_address, "--metrics-bind-address"),
        Port::Probe => (settings.probe_bind_address, "--probe-bind-address"),
    };
    let Some(addr) = addr else { return Ok(None) };
    let (connections, health) = (Connections::new(health.drain()), health.clone());
    let handler: Handler = Arc::new(move |request| match (port, request.uri.path()) {
        (Port::Healthz, "/healthz") => health.healthz(),
        (Port::Healthz | Port::Probe, "/livez") => health.livez(),
        (Port::Healthz | Port::Probe, "/readyz") => health.readyz(),
        (Port::Metrics, "/metrics") => {
            let accepted = request.headers.get(ACCEPT).and_then(|value| value.to_str().ok());
            let format = Format::accepted_by(accepted.unwrap_or_default());
            respond(true, format.content_type(), health.metrics().encode_as(format))
        }
        (Port::Metrics, "/healthz") => respond(true, TEXT, "ok".into()),
        (Port::Metrics, "/proxyMode") => respond(true, TEXT, "ebpf".into()),
        (Port::Metrics, "/configz") => respond(true, JSON, health.configz()),
        _ => {
            let mut response = respond(true, TEXT, "404 page not found\n".into());
            *response.status_mut() = StatusCode::NOT_FOUND;
            response
        }
    });

    let mut listener = Listener::new(addr, Wildcard::BothFamilies);
    if settings.bind_address_hard_fail {
        let advice = || format!("cannot listen on {addr}: free the port or change {flag}");
        listener.bind().with_context(advice)?;
    }
    listener.start(handler, connections, reporter, |error| {
        let message = format!("cannot listen on {addr}: {error}; free the port or change {flag}");
        reporter.node_problem("PortUnavailable", message)
    });
    Ok(Some(listener))
}

#[cfg(test)]
mod tests;
