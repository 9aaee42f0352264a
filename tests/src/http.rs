//! Plain HTTP from inside a host.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use ureq::http::{HeaderMap, Request};

use crate::{Host, Must};

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).must(format_args!("parsing {:?}", self.body))
    }
}

pub(crate) fn client(timeout: Duration) -> ureq::Agent {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    config.timeout_global(Some(timeout)).build().into()
}

impl Host {
    /// Any status is a response; only a failure to get one is an error.
    pub fn get(&self, server: impl Into<SocketAddr>, path: &str) -> Result<Response> {
        self.http("GET", server, path)
    }

    pub fn http(
        &self,
        method: &str,
        server: impl Into<SocketAddr>,
        path: &str,
    ) -> Result<Response> {
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", server.into()));
        self.send(
            client(crate::wait::stretched(Duration::from_secs(2))),
            request.body(String::new())?,
        )
    }

    pub fn get_accepting(
        &self,
        server: impl Into<SocketAddr>,
        path: &str,
        accept: &str,
    ) -> Result<Response> {
        let request =
            Request::get(format!("http://{}{path}", server.into())).header("accept", accept);
        self.send(
            client(crate::wait::stretched(Duration::from_secs(2))),
            request.body(String::new())?,
        )
    }

    pub(crate) fn send(&self, client: ureq::Agent, request: Request<String>) -> Result<Response> {
        self.run(move || {
            let (head, mut body) = client.run(request)?.into_parts();
            let body = body.with_config().read_to_string()?;
            Ok(Response { status: head.status.as_u16(), headers: head.headers, body })
        })
    }
}
