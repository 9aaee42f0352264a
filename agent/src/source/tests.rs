//! Both sources, end to end. A scripted server stands in for the answers that a real one rarely gives.

use std::{collections::VecDeque, fs, sync::Mutex, time::Duration};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use super::*;

const CLUSTER: &str = include_str!("testdata/cluster.yaml");
const DEADLINE: Duration = Duration::from_secs(30);

struct Source {
    updates: mpsc::Receiver<Update>,
    metrics: Metrics,
}

impl Source {
    fn start(flags: &[&str]) -> Result<Self> {
        let (settings, metrics) = (Settings::from_flags(flags)?, Metrics::new());
        let reporter = Reporter::new(&settings, metrics.clone());
        Ok(Self {
            updates: spawn(&settings, Freshness::Cached, reporter, metrics.clone())?,
            metrics,
        })
    }

    /// Checks the next updates about one kind: `[`, `+name`, `-name` and `]`.
    async fn expect(&mut self, kind: Kind, expected: &str) {
        let mut seen = Vec::new();
        while seen.len() < expected.split(' ').count() {
            let update = timeout(DEADLINE, self.updates.recv()).await;
            seen.push(match update.unwrap_or_else(|_| panic!("only {seen:?}")).unwrap() {
                Update::ListStarted(of) if of == kind => "[".into(),
                Update::ListFinished(of) if of == kind => "]".into(),
                Update::Apply(name, Object::Service(_)) => format!("+{}", name.name),
                Update::Delete(of, name) if of == kind => format!("-{}", name.name),
                _ => continue,
            });
        }
        assert_eq!(seen.join(" "), expected);
    }
}

/// Answers requests for Services from a script, and all others with 404.
struct Server {
    script: Mutex<VecDeque<(u16, String)>>,
    /// The head of each request for Services.
    asked: Mutex<Vec<String>>,
    url: String,
}

impl Server {
    async fn start(script: impl Into<VecDeque<(u16, String)>>) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server =
            Arc::new(Self { script: Mutex::new(script.into()), asked: Mutex::default(), url });
        let shared = server.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(shared.clone().answer(stream));
            }
        });
        server
    }

    async fn answer(self: Arc<Self>, stream: TcpStream) -> std::io::Result<()> {
        let (mut stream, mut head) = (BufReader::new(stream), String::new());
        while stream.read_line(&mut head).await? > 2 {}
        let mut answer = Some((404, String::new()));
        if head.contains("/services?") {
            self.asked.lock().unwrap().push(head);
            answer = self.script.lock().unwrap().pop_front();
        }
        let Some((code, body)) = answer else { return std::future::pending().await };
        stream
            .write_all(format!("HTTP/1.1 {code} X\r\nConnection: close\r\n\r\n{body}").as_bytes())
            .await
    }

    fn source(&self, dir: &std::path::Path, servers: &str) -> Source {
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": self.url, "insecure-skip-tls-verify": true}}],
            "users": [{"name": "u", "user": {"tokenFile": "token"}}],
        });
        fs::write(dir.join("kubeconfig"), kubeconfig.to_string()).unwrap();
        fs::write(dir.join("token"), "first\n").unwrap();
        let path = dir.join("kubeconfig");
        Source::start(&["--kubeconfig", path.to_str().unwrap(), "--api-server", servers]).unwrap()
    }

    fn asked(&self, nth: usize) -> String {
        self.asked.lock().unwrap()[nth].clone()
    }
}

fn service(name: &str, version: &str) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version}, "spec": {"clusterIP": "10.96.0.1"}})
}

fn page(next: &str, items: &[Value]) -> (u16, String) {
    (
        200,
        json!({"metadata": {"resourceVersion": "5", "continue": next}, "items": items}).to_string(),
    )
}

fn watch(events: &[(&str, Value)]) -> (u16, String) {
    let line =
        |(kind, object): &(&str, Value)| format!("{}\n", json!({"type": kind, "object": object}));
    (200, events.iter().map(line).collect())
}

#[tokio::test]
async fn pages_then_watches_resumes_and_relists() {
    let broken =
        json!({"metadata": {"name": "bad", "resourceVersion": "6"}, "spec": {"ports": "none"}});
    let server = Server::start([
        page("a+b", &[service("a", "1"), broken.clone()]),
        page("", &[service("b", "2")]),
        watch(&[
            ("MODIFIED", broken),
            ("DELETED", service("a", "7")),
            ("BOOKMARK", service("", "9")),
        ]),
        watch(&[("ADDED", service("c", "10")), ("ERROR", json!({"code": 410}))]),
        page("", &[service("c", "10")]),
    ])
    .await;
    let dir = tempfile::tempdir().unwrap();
    let mut source = server.source(dir.path(), "");
    source.expect(Kind::Service, "[ +a -bad +b ] -bad -a +c [ +c ]").await;
    let is_cached = |request: usize| server.asked(request).contains("resourceVersion=0");
    assert!(is_cached(0) && !is_cached(1) && !is_cached(4));
    assert!(server.asked(1).contains("continue=a%2Bb"));
    assert!(server.asked(2).contains("resourceVersion=5"));
    assert!(server.asked(3).contains("resourceVersion=9"));
    assert!(source.metrics.encode().contains("{reason=\"UndecodableObject\"} 2"));
}

#[tokio::test]
async fn only_a_whole_list_finishes() {
    let (_, whole) = page("", &[service("a", "1")]);
    let cut = whole[..whole.len() - 1].to_owned();
    let script =
        [(200, "<html>".into()), (200, "{}".into()), (200, cut), (403, "".into()), (200, whole)];
    let (server, dir) = (Server::start(script).await, tempfile::tempdir().unwrap());
    server.source(dir.path(), "").expect(Kind::Service, "[ [ [ +a [ +a ]").await;
}

#[tokio::test]
async fn fails_over_and_sends_the_current_token() {
    let sick = Server::start([(503, String::new())]).await;
    let well = Server::start([page("", &[service("a", "1")])]).await;
    let dir = tempfile::tempdir().unwrap();
    let mut source = sick.source(dir.path(), &format!("{},{}", sick.url, well.url));
    fs::write(dir.path().join("token"), "second\n").unwrap();
    source.expect(Kind::Service, "[ +a ]").await;
    assert!(well.asked(0).contains("Bearer second\r\n"));
}

#[tokio::test]
async fn a_cluster_without_service_cidrs_has_none() {
    let (server, dir) = (Server::start([]).await, tempfile::tempdir().unwrap());
    let mut source = server.source(dir.path(), "");
    source.expect(Kind::ServiceCidr, "[ ]").await;
    assert!(source.metrics.staleness().of(Kind::Node).is_some());
}

#[tokio::test]
async fn files_are_followed_and_a_bad_one_changes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
    write("cluster.yaml", CLUSTER);
    write("notes.txt", "not: [read");
    let mut source = Source::start(&["--objects", dir.path().to_str().unwrap()]).unwrap();
    source.expect(Kind::Service, "[ +web ]").await;

    write("cluster.yaml", "kind: [");
    let noticed = async {
        while !source.metrics.encode().contains("InvalidObjectsFile") {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(DEADLINE, noticed).await.unwrap();
    assert!(source.metrics.staleness().of(Kind::Service).is_some());

    write("more.json", &json!({"kind": "ServiceList", "items": [service("db", "1")]}).to_string());
    fs::remove_file(dir.path().join("cluster.yaml")).unwrap();
    source.expect(Kind::Service, "+db -web").await;
}

#[tokio::test]
async fn files_get_the_api_servers_defaults_and_errors_name_the_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = async |text: &str| {
        fs::write(&file, text).unwrap();
        snapshot(&ObjectSource::Files(file.path().into()), "node-1").await
    };
    let objects = read(CLUSTER).await.unwrap().objects;
    let [(_, Object::Service(_)), (name, Object::Slice(slice))] = &objects[..] else {
        panic!("{objects:?}")
    };
    assert_eq!((name, slice.ports.len()), (&Name::new("default", "web-1"), 1));

    let error =
        format!("{:#}", read(&CLUSTER.replace("port: 80\n", "port: eighty\n")).await.unwrap_err());
    assert!(error.contains("line 4: Service web") && error.contains("eighty"), "{error}");
}
