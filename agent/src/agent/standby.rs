//! Detects a kube-proxy on the node, and when it stops.
//!
//! kube-proxy is recognised by what its ports answer. That needs no view of the host's processes, and also finds one that is part
//! of another program, as in k3s.

use std::{
    future::pending,
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::Result;
use socket2::{Domain, Socket, Type};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    config::{HEALTHZ_PORT, METRICS_PORT, Settings, Takeover},
    dataplane::{PinDir, hooks},
    http::inherited,
};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(100);
const LONGEST_ANSWER: u64 = 4096;

/// With the address of a port on which a kube-proxy has answered.
#[derive(Clone, Copy)]
pub struct Standby(Option<SocketAddr>);

/// Whether to stand by. A node that sluice has taken over stays its own, since detaching cuts connections.
pub async fn needed(settings: &Settings, pins: &PinDir) -> Result<Option<Standby>> {
    let kube_proxy = find(settings).await;
    if pins.filled().exists() || !hooks::attachments(pins)?.is_empty() {
        if let Some(addr) = kube_proxy {
            tracing::warn!(
                "kube-proxy answers on {addr}, but sluice has this node already and keeps it; to hand it back, stop \
                 sluice and run `sluice cleanup`"
            );
        }
        return Ok(None);
    }
    match (settings.takeover, kube_proxy) {
        (Takeover::Auto, None) => return Ok(None),
        (Takeover::Auto, Some(addr)) => tracing::info!(
            "kube-proxy answers on {addr}; standing by, with nothing attached, until it stops"
        ),
        (Takeover::Label, _) => tracing::info!(
            "standing by, with nothing attached, until the Node has sluice.io/active=true and no kube-proxy runs"
        ),
        (Takeover::Never, _) => {}
    }
    Ok(Some(Standby(kube_proxy)))
}

/// Resolves when the agent may take over. `is_allowed` follows `--takeover`.
pub async fn ended(
    standby: Option<Standby>,
    settings: &Settings,
    mut is_allowed: watch::Receiver<bool>,
) {
    let Some(Standby(known)) = standby else { return pending().await };
    while is_allowed.wait_for(|&is_allowed| is_allowed).await.is_ok() {
        // One that is too busy to answer now is still there.
        if let Some(addr) = find(settings).await.or(known) {
            while !is_free(addr) {
                sleep(POLL).await;
            }
        }
        if *is_allowed.borrow() {
            return tracing::info!("kube-proxy has stopped; taking over");
        }
    }
    pending().await
}

/// The address of a port on which a kube-proxy answers.
async fn find(settings: &Settings) -> Option<SocketAddr> {
    let modes = ["\niptables", "\nnftables", "\nipvs"];
    for (configured, port, path, signs) in [
        (settings.healthz_bind_address, HEALTHZ_PORT, "/healthz", &["\"lastUpdated\""][..]),
        (settings.metrics_bind_address, METRICS_PORT, "/proxyMode", &modes),
    ] {
        let usual = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let configured = configured.map(|addr| match addr.ip().is_unspecified() {
            true => SocketAddr::new(usual.ip(), addr.port()),
            false => addr,
        });
        let addrs = configured.filter(|&addr| addr != usual).into_iter().chain([usual]);
        for addr in addrs.filter(|&addr| !is_free(addr) && !inherited::holds(addr.port())) {
            if let Ok(Ok(answer)) = timeout(ANSWER_TIMEOUT, get(addr, path)).await
                && signs.iter().any(|sign| answer.contains(sign))
            {
                return Some(addr);
            }
        }
    }
    None
}

async fn get(addr: SocketAddr, path: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect(addr).await?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut answer = String::new();
    stream.take(LONGEST_ANSWER).read_to_string(&mut answer).await?;
    Ok(answer)
}

/// Binding without listening sends no packet, and does not stop another process from binding the port.
fn is_free(addr: SocketAddr) -> bool {
    let bind = || {
        let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&addr.into())
    };
    !bind().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}
