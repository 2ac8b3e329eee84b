//! The JSON messages of kube-scheduler's extender API.
//!
//! A request can list thousands of nodes, so names and Node objects are borrowed from its body.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The body of `filter` and `prioritize`. It has `node_names` if the extender is configured as
/// `nodeCacheCapable`, and `nodes` otherwise.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ExtenderArgs<'a> {
    #[serde(alias = "pod")]
    pod: core::Pod,
    #[serde(borrow, alias = "nodes")]
    nodes: Option<NodeList<'a>>,
    #[serde(borrow, alias = "nodenames", alias = "nodeNames")]
    node_names: Option<Vec<NodeName<'a>>>,
}

#[derive(Deserialize, Serialize)]
struct NodeList<'a> {
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct NodeName<'a>(#[serde(borrow)] Cow<'a, str>);

/// The part of a Node object that is read.
#[derive(Deserialize)]
struct NodeObject {
    metadata: NodeMetadata,
}

#[derive(Deserialize)]
struct NodeMetadata {
    name: String,
}

/// The reply to `filter`. It lists the nodes that passed in the form that the request had.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct FilterResult<'a> {
    nodes: Option<NodeList<'a>>,
    node_names: Option<Vec<&'a str>>,
    /// The reasons, by node. Under `FailedNodes`, kube-scheduler would look for pods to preempt,
    /// which cannot help.
    failed_and_unresolvable_nodes: BTreeMap<&'a str, String>,
}

/// The body of `bind`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct BindingArgs {
    pub pod_name: String,
    pub pod_namespace: String,
    #[serde(rename = "PodUID")]
    pub pod_uid: String,
    pub node: String,
}

/// The nodes that kube-scheduler asks about.
pub struct Candidates<'a> {
    names: Vec<NodeName<'a>>,
    /// The Node objects in the order of `names`, if the request had objects.
    objects: Option<Vec<&'a RawValue>>,
}

/// Reads the body of `filter` or `prioritize`.
pub fn parse_args(body: &[u8]) -> serde_json::Result<(core::Pod, Candidates<'_>)> {
    let ExtenderArgs { pod, nodes, node_names } = serde_json::from_slice(body)?;
    if let Some(names) = node_names {
        return Ok((pod, Candidates { names, objects: None }));
    }
    let objects = nodes.map(|list| list.items.unwrap_or_default());
    let mut names = Vec::new();
    for object in objects.iter().flatten() {
        let node: NodeObject = serde_json::from_str(object.get())?;
        names.push(NodeName(node.metadata.name.into()));
    }
    Ok((pod, Candidates { names, objects }))
}

impl Candidates<'_> {
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.names.iter().map(|NodeName(name)| name.as_ref())
    }

    pub fn filter_result<'a>(
        &'a self,
        passed: Vec<&'a str>,
        failed: BTreeMap<&'a str, String>,
    ) -> FilterResult<'a> {
        let mut result =
            FilterResult { nodes: None, node_names: None, failed_and_unresolvable_nodes: failed };
        if let Some(objects) = &self.objects {
            let passed: FxHashSet<&str> = passed.into_iter().collect();
            let items = objects
                .iter()
                .zip(self.names())
                .filter(|(_, name)| passed.contains(name))
                .map(|(&object, _)| object)
                .collect();
            result.nodes = Some(NodeList { items: Some(items) });
        } else {
            result.node_names = Some(passed);
        }
        result
    }
}
