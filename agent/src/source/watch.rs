//! Lists one kind of object, then watches it, for ever.

use std::{
    net::IpAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use http::{HeaderValue, header};
use kube::core::{
    Request,
    params::{ListParams, WatchParams},
};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    api::{Answer, Api, Refusal},
    backoff,
    convert::{Decoded, Scope, decode_or_skip},
    node_rows::{self, NodeRows},
    sink::Sink,
    split::Splitter,
    wire,
};
use crate::{
    model::{Kind, Name, Update},
    telemetry::metrics::Metrics,
};

const PAGE: u32 = 1000;
/// The server gives up on a list after a minute.
const LIST_PATIENCE: Duration = Duration::from_secs(70);
const WATCH_START_PATIENCE: Duration = Duration::from_secs(15);
/// The server is asked to end each watch after this many seconds. Bookmarks are not promised, so
/// this is the one sign of life that an idle watch is sure to give.
const WATCH_SECONDS: std::ops::Range<u32> = 55..80;
const WATCH_PATIENCE: Duration = Duration::from_secs(90);
/// A watch that ends sooner counts as a failure, so that a broken server is not asked in a loop.
const SHORT_WATCH: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
/// The longest wait between attempts to list a kind that is unknown or forbidden.
const MAX_ABSENT_BACKOFF: Duration = Duration::from_secs(60);
const LOG_EVERY: Duration = Duration::from_secs(30);

const NOT_IGNORED: &str =
    "!service.kubernetes.io/headless,!service.kubernetes.io/service-proxy-name";

pub struct Watcher {
    api: Arc<Api>,
    kind: Kind,
    scope: Scope,
    /// Where a watch resumes. `None` means that a list must come first.
    version: Option<String>,
    listed: bool,
    /// How recent the next list must be.
    freshness: Freshness,
    /// Stays empty for any kind but Nodes.
    nodes: NodeRows,
}

/// How recent a list must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Latest,
    /// From the API server's cache, which is much cheaper for it and for etcd. The list may be old,
    /// but the watch then delivers the newer changes.
    Cached,
}

/// A list in progress.
struct Listing<'a> {
    watcher: &'a Watcher,
    page: Answer<'a>,
    splitter: Splitter,
    version: String,
}

#[expect(clippy::large_enum_variant, reason = "nearly every event is the large one")]
enum Event {
    Apply(Decoded),
    Delete {
        name: Name,
        version: String,
    },
    /// A Node's name and first addresses, in place of the object.
    Row {
        name: Arc<str>,
        addresses: Vec<IpAddr>,
        is_new: bool,
        version: String,
    },
    Bookmark(String),
}

impl Watcher {
    pub fn new(api: Arc<Api>, kind: Kind, scope: Scope) -> Self {
        let nodes = NodeRows::new(scope.node.clone());
        Self { api, kind, scope, version: None, listed: false, freshness: Freshness::Latest, nodes }
    }

    pub async fn run(mut self, first_list: Freshness, sink: Sink, metrics: Metrics) {
        self.freshness = first_list;
        let (kind, mut failures, mut logged) = (self.kind, 0, None::<Instant>);
        let mut absent = false;
        loop {
            let mut opened = None;
            let result = self.list_and_watch(&sink, || {
                opened = Some(Instant::now());
                metrics.staleness().mark_current(kind);
                if logged.take().is_some() {
                    tracing::info!("watching {}s again", kind.as_str());
                }
            });
            let result = result.await;
            let lasted = opened.is_some_and(|at| at.elapsed() >= SHORT_WATCH);
            failures = if lasted { 0 } else { failures + 1 };
            let Err(error) = result else {
                sleep(self.backoff(failures, MAX_BACKOFF)).await;
                continue;
            };

            if self.is_absent(&error) {
                if !std::mem::replace(&mut absent, true) {
                    tracing::warn!("going on without {}s: {error:#}", kind.as_str());
                    sink.send(Update::ListStarted(kind)).await;
                    sink.send(Update::ListFinished(kind)).await;
                }
                metrics.staleness().mark_current(kind);
                sleep(self.backoff(failures, MAX_ABSENT_BACKOFF)).await;
                continue;
            }
            metrics.staleness().mark_stale(kind, self.api.last_heard());
            if self.version.is_some() && is_expired(&error) {
                tracing::info!("the watch of {}s expired; listing again", kind.as_str());
                self.version = None;
            } else if logged.is_none_or(|at| at.elapsed() > LOG_EVERY) {
                tracing::warn!("cannot follow {}s, retrying: {error:#}", kind.as_str());
                logged = Some(Instant::now());
            }
            let asked = error.downcast_ref::<Refusal>().map_or(Duration::ZERO, |r| r.retry_after);
            sleep(asked + self.backoff(failures, MAX_BACKOFF)).await;
        }
    }

    pub async fn list_once(self) -> Result<Vec<Decoded>> {
        let list = async || self.start_list().await?.all().await;
        let mut result = list().await;
        for _ in 1..self.api.addresses() {
            if result.is_err() {
                result = list().await;
            }
        }
        result.or_else(|error| if self.is_absent(&error) { Ok(Vec::new()) } else { Err(error) })
    }

    fn backoff(&self, failures: usize, max: Duration) -> Duration {
        backoff::after(failures, self.api.addresses(), max)
    }

    /// Older clusters have no ServiceCIDRs, and kube-proxy's role may not read Pods. Services work
    /// without either. `--pod-routes` needs Pods, because an empty list would remove routes to them.
    fn is_absent(&self, error: &anyhow::Error) -> bool {
        let optional =
            self.kind == Kind::ServiceCidr || (self.kind == Kind::Pod && !self.scope.all_pods);
        optional && !self.listed && matches!(Refusal::code_of(error), Some(403 | 404))
    }

    async fn list_and_watch(&mut self, sink: &Sink, opened: impl FnOnce()) -> Result<()> {
        let version = match self.version.clone() {
            Some(version) => version,
            None => self.list(sink).await?,
        };
        (self.version, self.listed) = (Some(version.clone()), true);
        self.freshness = Freshness::Latest;

        let (label_selector, field_selector) = self.selectors();
        let timeout = Some(fastrand::u32(WATCH_SECONDS));
        let params = WatchParams { label_selector, field_selector, timeout, ..Default::default() };
        let mut request = self.request().watch(&params, &version)?;
        if self.kind == Kind::Node {
            *request.uri_mut() = format!("{}&includeObject=None", request.uri()).parse()?;
            request
                .headers_mut()
                .insert(header::ACCEPT, HeaderValue::from_static(node_rows::ACCEPT));
        }
        let api = self.api.clone();
        let mut answer = api.send(request, WATCH_START_PATIENCE).await?;
        opened();

        let mut splitter = Splitter::stream();
        loop {
            if let Some(name) = self.nodes.take_due() {
                self.read_node(&name, false, self.version.clone(), sink).await?;
            }
            let next_read = self.nodes.next_read();
            let chunk = tokio::select! {
                chunk = answer.chunk(WATCH_PATIENCE) => chunk?,
                () = sleep_until(next_read.unwrap_or_else(Instant::now)), if next_read.is_some() => continue,
            };
            let Some(chunk) = chunk else { return Ok(()) };
            let mut events = Vec::new();
            splitter.feed(&chunk, |json| events.push(self.event(json)))?;
            for event in events {
                let version = self.follow(event?, sink).await?;
                if !version.is_empty() {
                    self.version = Some(version);
                }
            }
        }
    }

    /// Returns the event's resource version.
    async fn follow(&mut self, event: Event, sink: &Sink) -> Result<String> {
        Ok(match event {
            Event::Bookmark(version) => version,
            Event::Apply(mut decoded) => {
                let version = std::mem::take(&mut decoded.version);
                sink.apply(self.kind, decoded).await;
                version
            }
            Event::Delete { name, version } => {
                self.nodes.found(&name.name, None, false);
                sink.send(Update::Delete(self.kind, name)).await;
                version
            }
            Event::Row { name, addresses, is_new, version } => {
                if is_new || self.nodes.must_read(&name, &addresses) {
                    self.read_node(&name, is_new, Some(version.clone()), sink).await?;
                }
                version
            }
        })
    }

    /// Reads a Node as it is at `version` or later. It is a list, so that the verb `get` is not needed.
    async fn read_node(
        &mut self,
        name: &Arc<str>,
        is_new: bool,
        version: Option<String>,
        sink: &Sink,
    ) -> Result<()> {
        let mut params = ListParams::default().fields(&format!("metadata.name={name}"));
        params.resource_version = version.filter(|version| !version.is_empty());
        let page = self.api.send(self.request().list(&params)?, LIST_PATIENCE).await?;
        let found =
            self.listing(page).all().await?.into_iter().find(|node| node.name.name == *name);
        self.nodes.found(name, found.as_ref().and_then(|node| node.object.as_ref()), is_new);
        // If it is gone, the watch is about to say so.
        if let Some(node) = found {
            sink.apply(self.kind, node).await;
        }
        Ok(())
    }

    fn event(&self, json: &[u8]) -> Result<Event> {
        // A resumed watch would deliver the same bad event again, so treat it as expired and relist.
        let event: wire::WatchEvent =
            serde_json::from_slice(json).context(Refusal::new(410, b""))?;
        let object = event.object.get().as_bytes();
        if self.kind == Kind::Node
            && let Some(row) = row_event(event.r#type, object)
        {
            return Ok(row);
        }
        Ok(match event.r#type {
            "ADDED" | "MODIFIED" => Event::Apply(decode_or_skip(self.kind, object, &self.scope)),
            "DELETED" => {
                let Decoded { name, version, .. } = decode_or_skip(self.kind, object, &self.scope);
                Event::Delete { name, version }
            }
            "BOOKMARK" => {
                let any: wire::AnyObject = serde_json::from_slice(object).unwrap_or_default();
                Event::Bookmark(any.metadata.resource_version.to_string())
            }
            _ => return Err(Refusal::new(500, object).into()),
        })
    }

    /// Returns the list's resource version.
    async fn list(&mut self, sink: &Sink) -> Result<String> {
        let (mut listing, mut count) = (self.start_list().await?, 0);
        let mut nodes = NodeRows::new(self.scope.node.clone());
        sink.send(Update::ListStarted(self.kind)).await;
        while let Some(objects) = listing.next().await? {
            count += objects.len();
            for decoded in objects {
                nodes.found(&decoded.name.name, decoded.object.as_ref(), false);
                sink.apply(self.kind, decoded).await;
            }
        }
        sink.send(Update::ListFinished(self.kind)).await;
        tracing::info!(count, "listed {}s", self.kind.as_str());
        if self.kind == Kind::Node {
            self.api.cluster_size.store(count, Ordering::Relaxed);
        }
        let version = listing.version;
        self.nodes = nodes;
        Ok(version)
    }

    async fn start_list(&self) -> Result<Listing<'_>> {
        Ok(self.listing(self.page(None).await?))
    }

    fn listing<'a>(&'a self, page: Answer<'a>) -> Listing<'a> {
        Listing { watcher: self, page, splitter: Splitter::list(), version: String::new() }
    }

    async fn page(&self, continue_token: Option<String>) -> Result<Answer<'_>> {
        let (label_selector, field_selector) = self.selectors();
        let params = ListParams { label_selector, field_selector, ..Default::default() };
        let params = match self.freshness {
            // The API server's cache does not paginate, so a continued list cannot come from it.
            Freshness::Cached if continue_token.is_none() => params.match_any(),
            _ => ListParams { limit: Some(PAGE), continue_token, ..params },
        };
        self.api.send(self.request().list(&params)?, LIST_PATIENCE).await
    }

    fn request(&self) -> Request {
        Request::new(match self.kind {
            Kind::Service => "/api/v1/services",
            Kind::EndpointSlice => "/apis/discovery.k8s.io/v1/endpointslices",
            Kind::Node => "/api/v1/nodes",
            Kind::Pod => "/api/v1/pods",
            Kind::ServiceCidr => "/apis/networking.k8s.io/v1/servicecidrs",
        })
    }

    /// The label selector and the field selector.
    fn selectors(&self) -> (Option<String>, Option<String>) {
        match self.kind {
            Kind::Service | Kind::EndpointSlice => (Some(NOT_IGNORED.into()), None),
            Kind::Pod if !self.scope.all_pods => {
                (None, Some(format!("spec.nodeName={}", self.scope.node)))
            }
            _ => (None, None),
        }
    }
}

impl Listing<'_> {
    async fn all(mut self) -> Result<Vec<Decoded>> {
        let mut all = Vec::new();
        while let Some(objects) = self.next().await? {
            all.extend(objects);
        }
        Ok(all)
    }

    /// Reads the next chunk of the response and returns the objects that end in it.
    async fn next(&mut self) -> Result<Option<Vec<Decoded>>> {
        let Watcher { kind, scope, .. } = self.watcher;
        let mut objects = Vec::new();
        if let Some(chunk) = self.page.chunk(LIST_PATIENCE).await? {
            self.splitter.feed(&chunk, |json| objects.push(decode_or_skip(*kind, json, scope)))?;
            return Ok(Some(objects));
        }
        // Check that the response was a complete list. Taking anything else for an empty list
        // would remove every Service.
        let splitter = std::mem::replace(&mut self.splitter, Splitter::list());
        let list: wire::AnyObject =
            serde_json::from_slice(splitter.rest()).context("the answer is not a whole list")?;
        self.version = list.metadata.resource_version.to_string();
        ensure!(!self.version.is_empty(), "the answer is not a list");
        if list.metadata.next_page.is_empty() {
            return Ok(None);
        }
        self.page = self.watcher.page(Some(list.metadata.next_page.to_string())).await?;
        Ok(Some(objects))
    }
}

/// `None` unless `object` is a table.
fn row_event(r#type: &str, object: &[u8]) -> Option<Event> {
    let table: wire::Table = serde_json::from_slice(object).ok()?;
    if &**table.kind != "Table" {
        return None;
    }
    let version = table.metadata.resource_version.to_string();
    let mut cells =
        table.rows.iter().flat_map(|row| row.cells.iter()).filter_map(|cell| cell.as_str());
    Some(match (r#type, cells.next()) {
        ("DELETED", Some(name)) => Event::Delete { name: Name::new("", name), version },
        ("ADDED" | "MODIFIED", Some(name)) => {
            let addresses = cells.filter_map(|cell| cell.parse().ok()).collect();
            Event::Row { name: name.into(), addresses, is_new: r#type == "ADDED", version }
        }
        _ => Event::Bookmark(version),
    })
}

/// Whether the server refused our resource version: too old, or too new after an etcd restore.
fn is_expired(error: &anyhow::Error) -> bool {
    Refusal::code_of(error) == Some(410)
        || format!("{error:#}").contains("Too large resource version")
}
