//! The metrics as a real Prometheus sees them, and the queries in `manifests/monitoring`.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use sluice_tests::address::pod_cidrs;
use sluice_tests::load::Flood;
use sluice_tests::{
    Agent, Cluster, Family, Node, PATIENCE, Protocol, Service, Slice, Value, eventually_within,
    json, tools,
};

use crate::runner::{Need, Scenario, scenario};

const PROMETHEUS_PORT: u16 = 9090;

pub fn all() -> Vec<Scenario> {
    let all = [
        scenario(connections_are_counted_per_service),
        scenario(every_query_finds_its_series).needs(Need::ApiServer),
    ];
    let mark = |s: Scenario| {
        s.setup(|setup| setup.nodes(1).flag("--per-service-metrics").flag("--max-flows=4096"))
    };
    all.map(|s| mark(s).once().differs("it has other metrics")).into()
}

fn connections_are_counted_per_service(c: &Cluster) {
    let [node] = c.nodes();
    let (client, backend) = (c.pod("client", node), c.pod("backend", node));
    let web = c.apply(Service::new("web").with_node_ports().backends(&[&backend]));
    c.settle();
    let series = "sluice_service_connections_total{service=\"test/web:tcp-80\"}";
    for family in Family::ALL {
        for (host, target) in [
            (&*client, web.cluster_ip()),
            (node, web.cluster_ip()),
            (&c.outside, web.node_port(node)),
        ] {
            host.connect(target.dial(family, Protocol::Tcp)).answer();
        }
    }
    assert_eq!(node.agent.metric(series).unwrap(), 6.0);
    node.agent.restart();
    assert_eq!(node.agent.metric(series).unwrap(), 6.0);

    c.delete(&web);
    c.settle();
    sluice_tests::eventually("the series goes with the Service", || {
        ensure!(!node.agent.metrics("/metrics")?.body.contains("test/web"));
        Ok(())
    });
}

fn manifest(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../manifests/monitoring").join(name)
}

/// Runs the alerts' test cases, and returns the alerts' expressions.
fn test_alerts(c: &Cluster) -> Vec<String> {
    let (alerts, cases) =
        (fs::read_to_string(manifest("alerts.yaml")).unwrap(), c.directory().join("cases.yaml"));
    fs::write(c.directory().join("rules.yaml"), alerts.split_once("\nspec:").unwrap().1).unwrap();
    fs::copy(manifest("alerts-test.yaml"), &cases).unwrap();
    let mut promtool = tools::command("promtool");
    promtool.args(["test", "rules"]).arg(&cases);
    c.nodes[0].check(promtool, "");

    let values = |key| alerts.lines().filter_map(move |line| line.trim().strip_prefix(key));
    let cases = fs::read_to_string(cases).unwrap();
    for alert in values("- alert: ") {
        assert!(cases.contains(&format!("alertname: {alert}\n")), "{alert} has no test case");
    }
    values("expr: ").map(String::from).collect()
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value =
        serde_json::from_slice(&fs::read(manifest("dashboard.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let query = |target: &Value| target["expr"].as_str().unwrap().replace("$instance", "node1");
    targets.map(|target| query(target).replace("$__rate_interval", "1m")).collect()
}

/// Waits until the query has a result, or has none.
#[track_caller]
fn expect(node: &Node, query: &str, has_result: bool) {
    let encoded = String::from_iter(query.bytes().map(|byte| format!("%{byte:02x}")));
    eventually_within(PATIENCE * 3, query, || {
        let response = node.get(
            (Ipv4Addr::LOCALHOST, PROMETHEUS_PORT),
            &format!("/api/v1/query?query={encoded}"),
        )?;
        ensure!(response.status == 200, "{}", response.body);
        ensure!(
            (response.json()["data"]["result"] != json!([])) == has_result,
            "{}",
            response.body
        );
        Ok(())
    });
}

fn every_query_finds_its_series(c: &Cluster) {
    let [node] = c.nodes();
    let config = json!({
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{
            "job_name": "sluice",
            "static_configs": [{
                "targets": [format!("127.0.0.1:{}", Agent::METRICS_PORT)],
                "labels": {"instance": node.name},
            }],
        }],
    });
    fs::write(c.directory().join("prometheus.yaml"), config.to_string()).unwrap();
    let mut prometheus = tools::command("prometheus");
    prometheus
        .current_dir(c.directory())
        .args(["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]);
    prometheus.arg(format!("--web.listen-address=127.0.0.1:{PROMETHEUS_PORT}"));
    let _prometheus = node.spawn(prometheus);

    // Some series need a reported problem, a Local Service with no local endpoint, or a slice with a trigger time.
    let off_cidr = c.pod_at("off-cidr", node, pod_cidrs(2).host(200));
    let changed = json!({"endpoints.kubernetes.io/last-change-trigger-time": jiff::Timestamp::now().to_string()});
    let slice = Slice::new("main", [c.outside.endpoint()])
        .patch(json!({"metadata": {"annotations": changed}}));
    let web =
        c.apply(Service::new("web").with_node_ports().external_policy("Local").slices([slice]));
    c.probe(&off_cidr, web.cluster_ip()).answers();

    // The top holder is named only if it has 1/64 of the table.
    Flood::new(&off_cidr, web.cluster_ip().udp()).send(400);

    let (alerts, panels) = (test_alerts(c), dashboard_queries());
    assert!(!alerts.is_empty() && !panels.is_empty());
    let page = node.agent.metrics("/metrics").unwrap();
    assert_eq!(page.headers["content-type"], "text/plain; version=0.0.4; charset=utf-8");
    assert!(page.body.contains("\nkubeproxy_sync_proxy_rules_no_local_endpoints_total{"));
    let mut promtool = tools::command("promtool");
    promtool.args(["check", "metrics"]);
    node.check(promtool, &page.body);
    let port = (Ipv4Addr::LOCALHOST, Agent::METRICS_PORT);
    let open_metrics =
        node.get_accepting(port, "/metrics", "application/openmetrics-text").unwrap();
    assert!(open_metrics.body.ends_with("# EOF\n"));

    for query in panels {
        expect(node, &query, true);
    }
    for alert in alerts {
        // The alert's expression must have a result once its threshold is removed, or the alert could never fire.
        let measure = alert.rsplitn(3, ' ').last().unwrap();
        expect(node, measure, true);
        // The latency alert may fire on a slow machine, so it is not required to be silent.
        if !alert.contains("duration_seconds") {
            expect(node, &alert, false);
        }
    }
}
