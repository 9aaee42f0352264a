//! The open connections, in bounded memory, and such that a flood displaces only its own.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    future::ready,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use hyper::{Request, Response, http::request::Parts, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit};
use tokio::{net::TcpStream, task::AbortHandle, time::timeout};

use super::drain::{Drain, InProgress};
use crate::sync::lock;

const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_HEADER_BYTES: usize = 16 << 10;
/// Connections that have sent nothing yet. They need no buffer, so there can be many.
const MAX_SILENT: usize = 8192;
const MAX_ACTIVE: usize = 128;

/// Answers a request, whatever its method.
pub type Handler = Arc<dyn Fn(&Parts) -> Response<String> + Send + Sync>;

#[derive(Clone)]
pub struct Connections {
    silent: Pool,
    active: Pool,
    pub(super) drain: Drain,
}

impl Connections {
    pub(super) fn new(drain: &Drain) -> Self {
        // Four pools must leave the agent half of its descriptors.
        let descriptors = getrlimit(RLIMIT_NOFILE).map_or(1024, |(most, _)| most as usize);
        Self {
            silent: Pool::new(MAX_SILENT.min(descriptors / 8)),
            active: Pool::new(MAX_ACTIVE),
            drain: drain.clone(),
        }
    }

    pub(super) fn serve(
        &self,
        stream: TcpStream,
        port: u16,
        client: IpAddr,
        handler: Handler,
        in_progress: InProgress,
    ) {
        let active = self.active.clone();
        self.silent.spawn(port, client, HEADER_TIMEOUT, async move {
            if let Ok(1..) = stream.peek(&mut [0]).await {
                active.spawn(
                    port,
                    client,
                    CONNECTION_TIMEOUT,
                    answer(stream, handler, in_progress),
                );
            }
        });
    }
}

async fn answer(stream: TcpStream, handler: Handler, _: InProgress) {
    let respond =
        move |request: Request<_>| ready(Ok::<_, Infallible>(handler(&request.into_parts().0)));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(stream), service_fn(respond));
    // Whatever the client did wrong, there is nobody to tell.
    let _ = connection.await;
}

/// A bounded set of tasks, one for each connection.
#[derive(Clone)]
struct Pool(Arc<Mutex<Tasks>>);

#[derive(Default)]
struct Tasks {
    most: usize,
    len: usize,
    /// Numbers the tasks, oldest first.
    spawned: u64,
    by_port: HashMap<u16, Clients>,
}

#[derive(Default)]
struct Clients {
    len: usize,
    tasks: HashMap<IpAddr, BTreeMap<u64, AbortHandle>>,
}

impl Pool {
    fn new(most: usize) -> Self {
        Self(Arc::new(Mutex::new(Tasks { most, ..Tasks::default() })))
    }

    fn spawn(
        &self,
        port: u16,
        client: IpAddr,
        limit: Duration,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        let (pool, mut tasks) = (self.0.clone(), lock(&self.0));
        if tasks.len >= tasks.most {
            tasks.evict();
        }
        (tasks.len, tasks.spawned) = (tasks.len + 1, tasks.spawned + 1);
        let number = tasks.spawned;
        let task = tokio::spawn(async move {
            let _ = timeout(limit, work).await;
            lock(&pool).remove(port, client, number);
        });
        let clients = tasks.by_port.entry(port).or_default();
        clients.len += 1;
        clients.tasks.entry(client).or_default().insert(number, task.abort_handle());
    }
}

impl Tasks {
    /// Closes the oldest connection of the client that has the most on the port that has the most.
    fn evict(&mut self) -> Option<()> {
        let (&port, clients) = self.by_port.iter().max_by_key(|(_, clients)| clients.len)?;
        let oldest = clients.tasks.iter().filter_map(|(&client, tasks)| {
            Some((std::cmp::Reverse(tasks.len()), *tasks.first_key_value()?.0, client))
        });
        let (_, number, client) = oldest.min()?;
        self.remove(port, client, number).as_ref().map(AbortHandle::abort)
    }

    fn remove(&mut self, port: u16, client: IpAddr, number: u64) -> Option<AbortHandle> {
        let clients = self.by_port.get_mut(&port)?;
        let tasks = clients.tasks.get_mut(&client)?;
        let task = tasks.remove(&number)?;
        if tasks.is_empty() {
            clients.tasks.remove(&client);
        }
        (self.len, clients.len) = (self.len - 1, clients.len - 1);
        if clients.len == 0 {
            self.by_port.remove(&port);
        }
        Some(task)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_displaces_only_its_own_connections() {
        let pool = Pool::new(8);
        let open = |port, host| {
            pool.spawn(port, [10, 0, 0, host].into(), Duration::MAX, std::future::pending())
        };
        let count =
            |port, host| lock(&pool.0).by_port[&port].tasks[&IpAddr::from([10, 0, 0, host])].len();
        [(1, 1), (1, 1), (2, 2)].into_iter().for_each(|(port, host)| open(port, host));

        (0..100).for_each(|_| open(2, 3));
        assert_eq!([count(1, 1), count(2, 2), count(2, 3)], [2, 1, 5]);
        (10..110).for_each(|host| open(2, host));
        assert_eq!((count(1, 1), lock(&pool.0).len), (2, 8));
    }
}
