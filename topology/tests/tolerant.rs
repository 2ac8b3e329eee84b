//! Documents from a newer version: read tolerantly between our programs, strictly from people.

use serde::Deserialize;
use serde_json::{Value, json};
use tightknit_topology::shared::{parse_tolerant, tolerant};
use tightknit_topology::{Domains, Topology, parse};

fn node() -> Value {
    json!({
        "gpus": [
            {"index": 0, "numa": 0, "fabric": {"cluster_uuid": "a", "clique_id": 7}},
            {"index": 1, "model": null, "withheld": "mig"},
        ],
        "nics": [{"name": "NIC0", "device": "mlx5_0"}],
        "links": [["X", "NV2"], ["NV2", "X"]],
        "weights": [[0, 5], [5, 0]],
    })
}

/// Adds a field named `future` to the object at a JSON pointer.
fn with_new_field(mut document: Value, pointer: &str) -> Value {
    document.pointer_mut(pointer).unwrap()["future"] = json!({"slices": [1, 2]});
    document
}

#[derive(Deserialize)]
struct Reply {
    #[serde(deserialize_with = "tolerant::deserialize")]
    topology: Option<Topology>,
}

#[test]
fn an_unknown_field_at_any_level_is_ignored_only_by_the_tolerant_readers() {
    let expected: Topology = serde_json::from_value(node()).unwrap();
    for pointer in ["", "/gpus/1", "/gpus/0/fabric", "/nics/0"] {
        let document = with_new_field(node(), pointer);
        let bytes = document.to_string().into_bytes();

        assert_eq!(tolerant::from_json::<Topology>(&bytes).unwrap(), expected);
        assert_eq!(parse_tolerant(&bytes).unwrap().topology, expected);
        let reply: Reply = serde_json::from_value(json!({"topology": document})).unwrap();
        assert_eq!(reply.topology.as_ref(), Some(&expected));

        let refusal = parse(&bytes).unwrap_err().to_string();
        assert!(refusal.contains("unknown field `future`"), "{refusal}");
        assert!(serde_json::from_slice::<Topology>(&bytes).is_err());
    }
}

#[test]
fn domains_may_have_unknown_fields_too() {
    let domains = json!({"domains": [{"name": "r0", "level": "rack", "nodes": ["a", "b"]}]});
    let expected: Domains = serde_json::from_value(domains.clone()).unwrap();
    for pointer in ["", "/domains/0"] {
        let bytes = with_new_field(domains.clone(), pointer).to_string().into_bytes();
        assert_eq!(tolerant::from_json::<Domains>(&bytes).unwrap(), expected);
        assert!(Domains::parse(&bytes).is_err());
    }
}

#[test]
fn known_fields_are_still_checked() {
    let mut document = with_new_field(node(), "");
    document["links"][0][1] = json!("NV0");
    let bytes = document.to_string().into_bytes();
    for refusal in [
        tolerant::from_json::<Topology>(&bytes).unwrap_err().to_string(),
        parse_tolerant(&bytes).unwrap_err().to_string(),
    ] {
        assert!(refusal.contains("links[0][1]: unknown link label `NV0`"), "{refusal}");
    }
}

#[test]
fn tolerant_parsing_keeps_the_warnings_and_the_other_formats() {
    let mut document = with_new_field(node(), "");
    document["links"][0][1] = json!("SYS");
    assert_eq!(parse_tolerant(document.to_string().as_bytes()).unwrap().warnings.len(), 1);

    let matrix = b"GPU0 GPU1\nGPU0 X NV2\nGPU1 NV2 X\n";
    assert_eq!(parse_tolerant(matrix).unwrap(), parse(matrix).unwrap());
}
