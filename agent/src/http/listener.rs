//! An HTTP listener that no client can stall.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    task::AbortHandle,
    time::sleep,
};

use super::{
    connections::{Connections, Handler},
    inherited,
};
use crate::{model::Problem, sync::lock, telemetry::report::Reporter};

const RETRY: Duration = Duration::from_millis(100);

/// What `0.0.0.0` and `::` cover.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wildcard {
    BothFamilies,
    OwnFamily,
}

#[must_use = "dropping a listener closes its port"]
pub struct Listener {
    port: Port,
    task: Option<AbortHandle>,
}

/// The socket, shared with the accept task so that dropping the listener frees the port at once,
/// without waiting for the task to run.
#[derive(Clone)]
struct Port {
    addr: SocketAddr,
    wildcard: Wildcard,
    socket: Arc<Mutex<Option<TcpListener>>>,
}

impl Listener {
    pub(super) fn new(addr: SocketAddr, wildcard: Wildcard) -> Self {
        let socket = Arc::default();
        inherited::register(&socket);
        Self { port: Port { addr, wildcard, socket }, task: None }
    }

    pub(super) fn bind(&self) -> io::Result<()> {
        self.port.bind()
    }

    /// Binds at once if the port is free. Otherwise it keeps retrying, and the problem that `taken` describes stands
    /// until it succeeds or is dropped.
    pub(super) fn start(
        &mut self,
        handler: Handler,
        connections: Connections,
        reporter: &Reporter,
        taken: impl FnOnce(io::Error) -> Problem,
    ) {
        let trouble = self.bind().err().map(|error| {
            // A listener that replaces another may start before that one's task has ended.
            let topic = format!("{} {}", self.port.addr, fastrand::u64(..));
            reporter.set_standing(&topic, [taken(error)]);
            PortTaken { reporter: reporter.clone(), topic }
        });
        let port = self.port.clone();
        let task = tokio::spawn(async move {
            while port.bind().is_err() {
                sleep(RETRY).await;
            }
            if let Some(_ended) = trouble {
                tracing::info!("now listening on {}", port.addr);
            }
            loop {
                let (accepted, in_progress) =
                    connections.drain.admit(|context| port.poll_accept(context)).await;
                match accepted {
                    Ok((stream, client)) => connections.serve(
                        stream,
                        port.addr.port(),
                        client.ip(),
                        handler.clone(),
                        in_progress,
                    ),
                    // Out of descriptors, most likely.
                    Err(_) => sleep(RETRY).await,
                }
                // Yield so that this connection is answered before a flood of newer ones evicts it.
                tokio::task::yield_now().await;
            }
        });
        self.task = Some(task.abort_handle());
    }
}

/// A standing problem, which ends when this is dropped.
struct PortTaken {
    reporter: Reporter,
    topic: String,
}

impl Drop for PortTaken {
    fn drop(&mut self) {
        self.reporter.set_standing(&self.topic, []);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
        lock(&self.port.socket).take();
    }
}

impl Port {
    fn bind(&self) -> io::Result<()> {
        let mut socket = lock(&self.socket);
        if socket.is_some() {
            return Ok(());
        }
        let port = self.addr.port();
        let bound = if self.wildcard == Wildcard::BothFamilies && self.addr.ip().is_unspecified() {
            match listen((Ipv6Addr::UNSPECIFIED, port).into(), false) {
                Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                    listen((Ipv4Addr::UNSPECIFIED, port).into(), false)
                }
                bound => bound,
            }
        } else {
            listen(self.addr, true)
        };
        *socket = Some(bound?);
        Ok(())
    }

    fn poll_accept(&self, context: &mut Context) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        lock(&self.socket).as_ref().map_or(Poll::Pending, |socket| socket.poll_accept(context))
    }
}

fn listen(addr: SocketAddr, only_v6: bool) -> io::Result<TcpListener> {
    if let Some(socket) = inherited::claim(addr) {
        return TcpListener::from_std(socket.into());
    }
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if addr.is_ipv6() {
        socket.set_only_v6(only_v6)?;
        // Without this, a new IPv6 address cannot be bound until duplicate address detection ends.
        socket.set_freebind_v6(true)?;
    }
    socket.bind(&addr.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}
