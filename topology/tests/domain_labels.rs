//! The domains that a node's labels name.

mod support;

use std::collections::BTreeMap;

use proptest::prelude::*;
use support::*;
use tightknit_topology::Level;
use tightknit_topology::shared::DomainLabels;

/// The domains of a node with some `KEY=VALUE` labels, nearest first.
fn domains(list: &str, labels: &[&str]) -> String {
    let pairs = labels.iter().map(|label| label.split_once('=').unwrap());
    let labels: BTreeMap<String, String> =
        pairs.map(|(key, value)| (key.into(), value.into())).collect();
    let found = list.parse::<DomainLabels>().unwrap().domains_of(&labels);
    let mut words = Vec::from_iter(found.nvlink.map(|name| format!("nvlink {name}")));
    words.extend(found.switches.iter().map(|(level, name)| format!("{level} {name}")));
    words.extend(found.zone.map(|name| format!("zone {name}")));
    words.join(", ")
}

const GKE: [&str; 4] = [
    "cloud.google.com/gce-topology-host=h",
    "cloud.google.com/gce-topology-subblock=sub",
    "cloud.google.com/gce-topology-block=block",
    "topology.kubernetes.io/zone=us-central1-a",
];
const EKS: [&str; 4] = [
    "topology.k8s.aws/network-node-layer-1=nn-1",
    "topology.k8s.aws/network-node-layer-2=nn-2",
    "topology.k8s.aws/network-node-layer-3=nn-3",
    "topology.k8s.aws/network-node-layer-4=nn-4",
];

#[test]
fn each_makers_labels_give_domains_by_default() {
    let topograph_on_gke = [
        "accelerator.topograph.run/domain=sub",
        "fabric.topograph.run/tier-0=sub",
        "fabric.topograph.run/tier-1=block",
        "fabric.topograph.run/tier-2=cluster",
    ];
    let older_topograph = [
        "network.topology.nvidia.com/accelerator=nvl",
        "network.topology.nvidia.com/leaf=l",
        "network.topology.nvidia.com/spine=s",
        "network.topology.nvidia.com/core=c",
    ];
    let cases: [(&[&str], &str); 9] = [
        (&GKE, "rack sub, spine block, zone us-central1-a"),
        (&GKE[2..3], "spine block"),
        (&EKS, "rack nn-4, spine nn-3, spine nn-2, spine nn-1"),
        (&EKS[..3], "rack nn-3, spine nn-2, spine nn-1"),
        (&older_topograph, "nvlink nvl, rack l, spine s, spine c"),
        (
            &[GKE, topograph_on_gke].concat(),
            "rack sub, spine block, spine cluster, zone us-central1-a",
        ),
        (&["accelerator.topograph.run/domain=cb"], "nvlink cb"),
        (&["accelerator.topograph.run/domain=cb", "nvidia.com/gpu.clique=9a.7"], "nvlink 9a.7"),
        (&["pool=a", "topology.kubernetes.io/zone="], ""),
    ];
    for (labels, expected) in cases {
        assert_eq!(domains("default", labels), expected);
        assert_eq!(domains("none", labels), "");
    }
}

#[test]
fn a_sites_list_replaces_the_default_or_comes_before_it() {
    let labels = [&GKE[..], &["tor=t1", "row=r1", "hall=h1"]].concat();
    assert_eq!(domains("rack=tor, spine=row, zone=hall", &labels), "rack t1, spine r1, zone h1");
    assert_eq!(domains("rack=tor,default", &labels), "rack t1, zone us-central1-a");
    assert_eq!(domains("rack=tor,default", &GKE), domains("default", &GKE));
}

#[test]
fn a_bad_list_is_refused() {
    for (list, message) in [
        ("", "give 1 to 64 labels"),
        (&"zone=z,".repeat(65), "give 1 to 64 labels"),
        (&"spine=s,".repeat(17), "at most 16 layers"),
        ("example.com/rack", "`example.com/rack` names no label; give nvlink=KEY"),
        ("row=a", "`row=a` names no label"),
        ("rack=", "`rack=` names no label"),
        ("rack=a=b", "`rack=a=b` names no label"),
        ("spine=b,rack=a", "list the nearest first"),
    ] {
        let error = list.parse::<DomainLabels>().unwrap_err();
        assert!(error.contains(message), "wanted {message:?}, got {error:?}");
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn any_list_gives_at_most_one_rack_and_reads_only_its_own_keys(
        list in "((nvlink|rack|spine|zone)=[a-f][, ]|default,){1,8}",
        labels in prop::collection::btree_map("[a-h]", "[x-z]?", 0..8),
    ) {
        let Ok(list) = list.parse::<DomainLabels>() else { return Ok(()) };
        let found = list.domains_of(&labels);
        prop_assert!(found.switches.iter().skip(1).all(|&(level, _)| level == Level::Spine));

        let mut own = labels.clone();
        own.retain(|key, _| list.has_key(key));
        prop_assert_eq!(list.domains_of(&own), found);
    }
}
