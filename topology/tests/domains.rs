//! The domains above nodes, from Slurm and from our YAML.

mod support;

use proptest::prelude::*;
use serde_json::json;
use support::*;
use tightknit_topology::{Domains, Error, Level, parse};

fn read(text: &str) -> Domains {
    Domains::parse(text.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{text}")).0
}

#[test]
fn a_slurm_tree_gives_racks_under_a_spine() {
    let expected = json!({"domains": [
        {
            "name": "s0",
            "level": "rack",
            "nodes": ["n08", "n09", "n10", "n11", "login"],
            "domains": [],
        },
        {
            "name": "s1",
            "level": "rack",
            "nodes": ["r1-n1", "r1-n3", "r2-n1", "r2-n3", "n12"],
            "domains": [],
        },
        {"name": "top", "level": "spine", "nodes": [], "domains": ["s0", "s1"]},
    ]});
    let tree =
        sample("slurm/tree.conf").replace('"', "").replace("Two racks", "Two racks, gpus: 8");
    for text in [
        sample("slurm/tree.conf"),
        tree.replace('\n', "\r\n"),
        tree.replace('=', " = "),
        tree.replace(",login", ", login"),
        format!("$ scontrol show topology\n{}", sample("slurm/scontrol-tree.txt")),
        sample("slurm-yaml/topology.yaml"),
    ] {
        assert_eq!(serde_json::to_value(read(&text)).unwrap(), expected);
        assert_eq!(parse(text.as_bytes()), Err(Error::NotANode));
    }
}

#[test]
fn slurm_blocks_are_grouped_by_their_sizes_and_their_level_is_not_guessed_silently() {
    let (domains, warnings) = Domains::parse(sample("slurm/blocks.conf").as_bytes()).unwrap();
    let spines: Vec<_> = domains
        .iter()
        .filter(|domain| domain.level == Level::Spine)
        .map(|domain| domain.domains.join(","))
        .collect();
    assert_eq!(spines, ["b1,b2", "b3"]);
    assert!(warnings[0].to_string().contains("level: nvlink"));
}

#[test]
fn slurm_blocks_read_alike_in_all_three_forms() {
    let blocks = read(&sample("slurm/blocks.conf"));
    assert_eq!(read(&sample("slurm/scontrol-blocks.txt")), blocks);

    // Without a default, the first topology that has domains is read.
    let yaml = sample("slurm-yaml/topology.yaml").replace("default: true", "default: false");
    let (domains, warnings) = Domains::parse(yaml.as_bytes()).unwrap();
    assert_eq!(domains, blocks);
    assert!(warnings[0].to_string().starts_with("of 3 topologies only `nvl` is read"));
}

#[test]
fn a_node_in_two_racks_is_pointed_out() {
    let (_, warnings) =
        Domains::parse(b"SwitchName=a Nodes=gpu0,gpu1\nSwitchName=b Nodes=gpu[1-2]").unwrap();
    assert!(warnings[0].to_string().starts_with("node gpu1 is in both a and b"));
}

#[test]
fn a_hundred_thousand_hosts_and_a_long_chain_are_read() {
    let racks: String =
        (0..5000).map(|rack| format!("SwitchName=r{rack} Nodes=r{rack}n[01-20]\n")).collect();
    let chain: String =
        (0..20_000).map(|link| format!("SwitchName=s{} Switches=s{link}\n", link + 1)).collect();
    let domains = read(&format!("{racks}{chain}SwitchName=s0 Switches=r[0-4999]"));
    assert_eq!(domains.iter().map(|domain| domain.nodes.len()).sum::<usize>(), 100_000);
    assert_eq!(read(&domains.to_json()), domains);
}

#[test]
fn bad_domains_are_refused_by_place() {
    let aliases: String = (1..12)
        .map(|level| format!("  - &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)))
        .collect();
    for (text, message) in [
        (
            "#\nSwitchName=a Nodes=n[1-999999999]",
            "line 2: with `n[1-999999999]` there are over 500000 names",
        ),
        (
            "SwitchName=a Nodes=[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9]",
            "which is the limit",
        ),
        ("SwitchName=a Nodes=n[5-1]", "is not a host range"),
        ("SwitchName=a Nodes=n[1-", "is not a host range"),
        ("SwitchName=a Nodes=<b>", "`<b>` is not a name"),
        ("SwitchName=a Nodes=", "`Nodes` has no value"),
        ("SwitchName=a", "needs Nodes or Switches"),
        ("SwitchName=a Node=n1", "unknown key `Node`"),
        (
            "SwitchName=a Nodes=n1\nInclude more.conf",
            "line 2: `Include more.conf` is not `Key=value`",
        ),
        ("SwitchName=a Nodes=n1\nSwitchName=a Nodes=n2", "line 2: `a` is defined twice"),
        ("SwitchName=a Switches=b", "line 1: `a` lists `b`, which is not defined"),
        (
            "SwitchName=z Switches=a\nSwitchName=a Switches=b\nSwitchName=b Switches=a",
            "line 2: `a` lies inside itself",
        ),
        ("BlockName=a Nodes=n1\nBlockSizes=2,6", "power of two"),
        ("BlockName=a Nodes=n1\nSwitchName=b Nodes=n2", "both switches and blocks"),
        ("BlockName=a Nodes=n1\nBlockSize=2", "line 2: `BlockSize` is one block's"),
        ("BlockName=a BlockSize=2\nAggregatedBlock=a BlockSize=6", "line 2: each block size"),
        ("SwitchName=a Level=1 LinkSpeed=1 Nodes=n1", "has no Switches; is the line cut off?"),
        ("- topology: t\n  ring: {rings: []}", "none has a `tree` or a `block`"),
        ("- topology: t\n  tree:\n    switches:\n    - switch: a", "line 4: the switch `a` needs"),
        ("- {topology: t, tree: {switches: [{switch: a, node: n}]}}", "unknown field `node`"),
        ("- {topology: t, block: {block_sizes: [0], blocks: []}}", "block_sizes: each block size"),
        ("domains: [{name: a, level: row}]", "unknown variant `row`"),
        (
            "domains: [{name: a, level: rack}, {name: b, level: nvlink, domains: a}]",
            "line 1: the nvlink `b` cannot hold the rack `a`",
        ),
        ("domains: []", "there are 0"),
        (
            &format!("domains:\n- name: a\n  level: rack\n  nodes:\n  - &a0 [n]\n{aliases}"),
            "bad YAML",
        ),
    ] {
        let error = Domains::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "wanted {message:?}, got {error:?}");
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn any_names_survive_being_written_as_ranges(
        names in prop::collection::btree_set("(n|r1-n|)0?(8|9|10|11|99|100)|login", 1..20),
    ) {
        let names = Vec::from_iter(names);
        let domains = read(&format!("SwitchName=a Nodes={}", names.join(",")));
        prop_assert_eq!(&read(&domains.to_yaml()).iter().next().unwrap().nodes.clone(), &names);
    }

    #[test]
    fn any_tree_reads_alike_in_all_three_forms_of_slurm(
        racks_by_spine in prop::collection::vec(1usize..5, 1..5),
    ) {
        let mut conf = String::new();
        let mut scontrol = String::new();
        let mut yaml = String::from("- topology: t\n  tree:\n    switches:\n");
        for (spine, racks) in racks_by_spine.into_iter().enumerate() {
            for rack in 1..=racks {
                let name = format!("s{spine}r{rack}");
                conf += &format!("SwitchName={name} Nodes={name}n[1-4]\n");
                scontrol += &format!("SwitchName={name} Level=0 LinkSpeed=1 Nodes={name}n[1-4]\n");
                yaml += &format!("    - switch: {name}\n      nodes: {name}n[1-4]\n");
            }
            let children = format!("s{spine}r[1-{racks}]");
            conf += &format!("SwitchName=s{spine} Switches={children}\n");
            scontrol +=
                &format!("SwitchName=s{spine} Level=1 Nodes={children}n[1-4] Switches={children}\n");
            yaml += &format!("    - switch: s{spine}\n      children: {children}\n");
        }
        prop_assert_eq!(read(&scontrol), read(&conf));
        prop_assert_eq!(read(&yaml), read(&conf));
    }

    #[test]
    fn a_damaged_file_is_refused_or_reads_back_from_its_dumps(edits in edits()) {
        for name in [
            "slurm/tree.conf",
            "slurm/blocks.conf",
            "slurm/scontrol-tree.txt",
            "slurm/scontrol-blocks.txt",
            "slurm-yaml/topology.yaml",
            "ibnetdiscover/two-rails.txt",
            "domains/cluster.yaml",
        ] {
            read(&sample(name));
            damage(&sample(name), &edits, |input| {
                let Ok((domains, _)) = Domains::parse(input) else { return false };
                let is_small = domains.iter().all(|domain| domain.nodes.len() < 1000);
                if is_small {
                    assert!(read(&domains.to_yaml()) == domains);
                    assert!(read(&domains.to_json()) == domains);
                }
                is_small
            });
        }
    }
}
