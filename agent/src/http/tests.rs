//! The listeners, through real sockets on the loopback device.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

use super::*;
use crate::{
    model::{Family, Name},
    telemetry::metrics::Metrics,
    telemetry::report::Reporter,
};

const DEADLINE: Duration = Duration::from_secs(30);

/// A port that is taken until the socket is dropped. Each test has its own loopback address.
fn taken(host: u8) -> (TcpListener, SocketAddr) {
    let socket = TcpListener::bind((Ipv4Addr::new(127, 0, 56, host), 0)).unwrap();
    let addr = socket.local_addr().unwrap();
    (socket, addr)
}

fn setup(flags: &[&str]) -> (Settings, Health) {
    let settings = Settings::from_flags(flags).unwrap();
    let health = Health::new(&settings, Metrics::new());
    health.programmed();
    (settings, health)
}

/// Waits for the port to open.
async fn get(addr: SocketAddr, path: &str) -> String {
    let exchange = async {
        let mut stream = loop {
            match TcpStream::connect(addr).await {
                Ok(stream) => break stream,
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        };
        stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        response
    };
    timeout(DEADLINE, exchange).await.unwrap()
}

#[tokio::test]
async fn each_port_serves_its_own_paths() {
    let paths = ["/healthz", "/livez", "/readyz?verbose", "/metrics", "/proxyMode", "/configz"];
    for (port, flag, served) in [
        (Port::Healthz, "--healthz-bind-address", "+++---"),
        (Port::Metrics, "--metrics-bind-address", "+--+++"),
        (Port::Probe, "--probe-bind-address", "-++---"),
    ] {
        let (_, addr) = taken(1);
        let (settings, health) = setup(&[flag, &addr.to_string()]);
        let _listener =
            serve(port, &settings, &health, &Reporter::new(&settings, Metrics::new())).unwrap();
        for (path, mark) in paths.into_iter().zip(served.chars()) {
            let response = get(addr, path).await;
            let status = if mark == '+' { "HTTP/1.1 200" } else { "HTTP/1.1 404" };
            assert!(response.starts_with(status), "{port:?} {path}: {response}");
            assert!(response.contains("X-Content-Type-Options: nosniff"));
        }
    }
}

#[tokio::test]
async fn a_taken_port_is_retried_or_fatal() {
    let (holder, addr) = taken(2);
    let (mut settings, health) = setup(&["--healthz-bind-address", &addr.to_string()]);
    let _listener =
        serve(Port::Healthz, &settings, &health, &Reporter::new(&settings, Metrics::new()))
            .unwrap();
    settings.bind_address_hard_fail = true;
    assert!(
        serve(Port::Healthz, &settings, &health, &Reporter::new(&settings, Metrics::new()))
            .is_err()
    );
    drop(holder);
    assert!(get(addr, "/healthz").await.contains("lastUpdated"));
}

#[tokio::test]
async fn a_health_check_port_follows_its_service() {
    let (holder, addr) = taken(3);
    let (settings, health) = setup(&[]);
    let reporter = Reporter::new(&settings, Metrics::new());
    let mut events = reporter.take_events().unwrap();
    let mut ports = HealthCheckPorts::new(health, reporter);
    let check = |count| {
        let local_endpoints = [(Family::V4, count)].into();
        Some(HealthCheck { uid: "".into(), port: addr.port(), local_endpoints })
    };
    let (old, new) = (Name::new("ns", "old"), Name::new("ns", "new"));

    ports.set(&old, check(2));
    ports.set_addresses([addr.ip()]);
    assert_eq!(events.try_recv().unwrap().name, old);
    drop(holder);
    assert!(get(addr, "/any").await.contains("X-Load-Balancing-Endpoint-Weight: 2"));
    ports.set(&old, check(0));
    assert!(get(addr, "/").await.starts_with("HTTP/1.1 503"));

    ports.set(&old, None);
    ports.set(&new, check(1));
    assert!(events.is_empty(), "the port was not free at once");
    assert!(get(addr, "/").await.contains("\"name\": \"new\""));
    ports.set_addresses(Vec::<IpAddr>::new());
    assert!(TcpStream::connect(addr).await.is_err());
}

#[tokio::test]
async fn a_drain_finishes_accepted_requests_and_leaves_new_ones_in_the_backlog() {
    let (_, addr) = taken(20);
    let (settings, health) = setup(&["--healthz-bind-address", &addr.to_string()]);
    let reporter = Reporter::new(&settings, Metrics::new());
    let _listener = serve(Port::Healthz, &settings, &health, &reporter).unwrap();
    let mut slow = TcpStream::connect(addr).await.unwrap();
    // Connections are accepted in order, so this one's answer shows that the first is in progress.
    get(addr, "/healthz").await;
    assert!(health.drain().wait(Duration::from_millis(10)).await.is_none());

    let finish = async {
        slow.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").await.unwrap();
        let mut response = String::new();
        slow.read_to_string(&mut response).await.unwrap();
        response
    };
    let (drained, response) = tokio::join!(health.drain().wait(DEADLINE), finish);
    assert!(drained.is_some() && response.starts_with("HTTP/1.1 200"), "{response}");

    let mut late = tokio::spawn(get(addr, "/healthz"));
    assert!(timeout(Duration::from_millis(50), &mut late).await.is_err());
    drop(drained);
    assert!(late.await.unwrap().starts_with("HTTP/1.1 200"));
}
