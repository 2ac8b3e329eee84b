//! The JSON messages of kube-scheduler's extender API.
//!
//! A request can list thousands of nodes, so names and Node objects are borrowed from its body.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use k8s_openapi::api::core::v1 as core;
use rustc_hash::FxHashSet;
use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Error;
use serde_json::value::RawValue;

use crate::controller::pod_limits::{MAX_POD_BYTES, POD_LIMITS};

/// Forty times what Kubernetes supports.
const MAX_CANDIDATES: usize = 200_000;

/// The body of `filter` and `prioritize`. It has `node_names` if the extender is configured as
/// `nodeCacheCapable`, and `nodes` otherwise.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ExtenderArgs<'a> {
    #[serde(borrow, alias = "pod")]
    pod: &'a RawValue,
    #[serde(borrow, alias = "nodes")]
    nodes: Option<NodeList<'a>>,
    #[serde(borrow, alias = "nodenames", alias = "nodeNames")]
    node_names: Option<Nodes<NodeName<'a>>>,
}

#[derive(Deserialize, Serialize)]
struct NodeList<'a> {
    #[serde(borrow)]
    items: Option<Nodes<&'a RawValue>>,
}

/// A list of at most [`MAX_CANDIDATES`]. It is counted as it is read, since a counting pass over
/// all Node objects would cost each pod more than the rest of its request.
#[derive(Serialize)]
#[serde(transparent)]
struct Nodes<T>(Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Nodes<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(NodesVisitor(PhantomData))
    }
}

struct NodesVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for NodesVisitor<T> {
    type Value = Nodes<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of nodes")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Nodes<T>, A::Error> {
        let mut nodes = Vec::new();
        while let Some(node) = list.next_element()? {
            if nodes.len() == MAX_CANDIDATES {
                return Err(A::Error::custom(format!(
                    "there are over {MAX_CANDIDATES} nodes, which is the limit; \
                     lower `percentageOfNodesToScore`"
                )));
            }
            nodes.push(node);
        }
        Ok(Nodes(nodes))
    }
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
    let pod = parse_pod(pod.get())?;
    if let Some(Nodes(names)) = node_names {
        return Ok((pod, Candidates { names, objects: None }));
    }
    let objects = nodes.map(|list| list.items.map_or_else(Vec::new, |Nodes(items)| items));
    let mut names = Vec::new();
    for object in objects.iter().flatten() {
        let node: NodeObject = serde_json::from_str(object.get())?;
        names.push(NodeName(node.metadata.name.into()));
    }
    Ok((pod, Candidates { names, objects }))
}

pub fn parse_pod(json: &str) -> serde_json::Result<core::Pod> {
    if json.len() > MAX_POD_BYTES {
        let limit_mib = MAX_POD_BYTES >> 20;
        return Err(Error::custom(format!("the pod is over the limit of {limit_mib} MiB")));
    }
    POD_LIMITS.check_json(json.as_bytes()).map_err(Error::custom)?;
    serde_json::from_str(json)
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
            result.nodes = Some(NodeList { items: Some(Nodes(items)) });
        } else {
            result.node_names = Some(passed);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_forms_of_the_nodes_come_back_as_they_were_sent() {
        let node = |name| json!({"metadata": {"name": name}});
        let cases = [
            ("NodeNames", json!(["a", "b"]), json!(["b"])),
            ("Nodes", json!({"items": [node("a"), node("b")]}), json!({"items": [node("b")]})),
        ];
        for (field, sent, passed) in cases {
            let body = json!({"Pod": {"metadata": {"name": "p"}}, field: sent}).to_string();
            let (pod, candidates) = parse_args(body.as_bytes()).unwrap();
            assert_eq!(pod.metadata.name.as_deref(), Some("p"));
            assert!(candidates.names().eq(["a", "b"]));
            assert_eq!(json!(candidates.filter_result(vec!["b"], BTreeMap::new()))[field], passed);
        }
    }

    #[test]
    fn a_list_is_refused_where_it_passes_its_limit() {
        let names = r#""a","#.repeat(MAX_CANDIDATES + 1);
        let containers = "{},".repeat(2_001);
        // The first two break off after the limit, which a reader of the whole list would report.
        let cases = [
            (format!(r#"{{"NodeNames":[{names}"#), "over 200000 nodes"),
            (format!(r#"{{"Nodes":{{"items":[{names}"#), "over 200000 nodes"),
            (
                format!(r#"{{"Pod":{{"spec":{{"containers":[{containers}0]}}}}}}"#),
                "2000 containers",
            ),
        ];
        for (body, expected) in cases {
            let refusal = parse_args(body.as_bytes()).err().unwrap().to_string();
            assert!(refusal.contains(expected), "{refusal}");
        }
    }
}
