//! The two text formats that scrapers ask for.

use std::fmt;

use prometheus_client::{
    encoding::{prometheus_text, text},
    registry::Registry,
};

/// kube-proxy's name for a gauge. Prometheus's own format keeps that suffix for counters.
pub(super) const GAUGE_NAMED_TOTAL: &str = "kubeproxy_sync_proxy_rules_no_local_endpoints_total";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Prometheus,
    OpenMetrics,
}

impl Format {
    pub fn accepted_by(accept_header: &str) -> Self {
        match accept_header.contains("application/openmetrics-text") {
            true => Self::OpenMetrics,
            false => Self::Prometheus,
        }
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Prometheus => prometheus_text::CONTENT_TYPE,
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
        }
    }

    pub(super) fn encode(self, page: &mut String, registry: &Registry) -> fmt::Result {
        if self == Self::OpenMetrics {
            return text::encode(page, registry);
        }
        prometheus_text::encode(page, registry)?;
        let [gauge, untyped] = ["gauge", "untyped"].map(|it| format!("{GAUGE_NAMED_TOTAL} {it}\n"));
        *page = page.replacen(&gauge, &untyped, 1);
        Ok(())
    }
}
