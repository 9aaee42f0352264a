//! The objects that run `tests/src/bin/workload.rs`, and its clients.

use std::process::Command;

use anyhow::Result;
use sluice_tests::{Host, Kubeadm, Value, json};

/// `base` with each field of `extra`.
pub fn merged(mut base: Value, extra: Value) -> Value {
    base.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    base
}

pub fn container(name: &str, arguments: &str) -> Value {
    json!({"name": name, "image": Kubeadm::WORKLOAD, "args": Vec::from_iter(arguments.split(' '))})
}

/// Its label `pod` has its name.
pub fn pod(name: &str, node: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "labels": {"pod": name}});
    let spec = merged(json!({"nodeName": node, "restartPolicy": "Never"}), spec);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

/// Port 80 to 8080, over TCP and UDP in both families, unless `spec` says otherwise.
pub fn service(name: &str, spec: Value) -> Value {
    let port =
        |p: &str| json!({"name": p.to_lowercase(), "protocol": p, "port": 80, "targetPort": 8080});
    let base = json!({"ipFamilyPolicy": "RequireDualStack", "ports": [port("TCP"), port("UDP")]});
    let spec = merged(base, spec);
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

/// The same program, for a host outside the cluster.
pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_workload"));
    command.args(arguments.split(' '));
    command
}

#[derive(Clone, Copy)]
pub enum Client<'a> {
    Pod(&'a str),
    Host(&'a Host),
}

impl Client<'_> {
    pub fn name(&self) -> &str {
        match self {
            Self::Pod(name) => name,
            Self::Host(host) => &host.name,
        }
    }

    pub fn run(self, k: &Kubeadm, arguments: &str) -> Result<String> {
        match self {
            Self::Pod(name) => k.try_kubectl(&format!("exec {name} -- workload {arguments}")),
            Self::Host(host) => Ok(host.check(command(arguments), "")),
        }
    }
}
