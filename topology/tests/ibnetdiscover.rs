//! Racks and spines from the output of `ibnetdiscover`.

mod support;

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use support::*;
use tightknit_topology::{Domains, Error, Level, parse};

const SAMPLE: &str = "ibnetdiscover/two-rails.txt";

fn read(text: &str) -> Domains {
    Domains::parse(text.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{text}")).0
}

/// The port lines of each switch, by its name.
#[derive(Default)]
struct Fabric {
    ports: BTreeMap<String, Vec<String>>,
    guids: BTreeMap<String, usize>,
}

impl Fabric {
    fn guid(&mut self, name: &str) -> String {
        let next = self.guids.len();
        format!("{:016x}", self.guids.entry(name.into()).or_insert(next))
    }

    fn add_port(&mut self, switch: &str, id: String, description: &str) {
        let ports = self.ports.entry(switch.into()).or_default();
        ports
            .push(format!("[{}]\t\"{id}\"[1]\t# \"{description}\" lid 1 4xNDR\n", ports.len() + 1));
    }

    fn plug(&mut self, adapter: &str, switch: &str) {
        let id = format!("H-{}", self.guid(&format!("{adapter} on {switch}")));
        self.add_port(switch, id, adapter);
    }

    fn cable(&mut self, a: &str, b: &str) {
        for (from, to) in [(a, b), (b, a)] {
            let id = format!("S-{}", self.guid(to));
            self.add_port(from, id, to);
        }
    }

    fn blocks(mut self) -> Vec<String> {
        let mut blocks = Vec::new();
        for (name, ports) in std::mem::take(&mut self.ports) {
            let guid = self.guid(&name);
            blocks.push(format!("Switch\t65 \"S-{guid}\"\t# \"{name}\"\n{}\n", ports.concat()));
        }
        blocks
    }
}

/// Racks of 10 hosts in pods, with a spine for each pod and rail, and two cores above the spines.
/// With three rails or more, the first host of each rack has a dead cable.
fn fat_tree(pods: usize, racks: usize, rails: usize) -> Fabric {
    let mut fabric = Fabric::default();
    for pod in 0..pods {
        for rail in 0..rails {
            let spine = format!("spine-{pod}-{rail}");
            fabric.cable(&spine, "core0");
            fabric.cable(&spine, "core1");
            for rack in 0..racks {
                let leaf = format!("leaf-{pod}-{rack}-{rail}");
                fabric.cable(&leaf, &spine);
                for host in usize::from(rail == 2)..10 {
                    fabric.plug(&format!("p{pod}r{rack}n{host} mlx5_{rail}"), &leaf);
                }
            }
        }
    }
    fabric
}

/// The hosts within each domain of a level, but for the management server `ufm`.
fn hosts_by_domain(domains: &Domains, level: Level) -> BTreeSet<BTreeSet<String>> {
    let mut within = BTreeMap::<&str, BTreeSet<String>>::new();
    let mut of_level = BTreeSet::new();
    for domain in domains.iter() {
        let inner = domain.domains.iter().flat_map(|name| &within[name.as_str()]);
        let hosts: BTreeSet<String> =
            domain.nodes.iter().chain(inner).filter(|host| *host != "ufm").cloned().collect();
        if domain.level == level && !hosts.is_empty() {
            of_level.insert(hosts.clone());
        }
        within.insert(&domain.name, hosts);
    }
    of_level
}

#[test]
fn hosts_that_share_their_leaves_are_a_rack_even_with_a_dead_cable() {
    let expected = "domains:
- {name: leaf-a0, level: rack, nodes: 'n[0-1]'}
- {name: S-0000000000000a04, level: rack, nodes: 'n[2-3]'}
- {name: spine1.0, level: spine, domains: 'S-0000000000000a04,leaf-a0'}";
    let text = sample(SAMPLE);
    let (_, warnings) = Domains::parse(text.as_bytes()).unwrap();
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].to_string().contains("left out: 1, such as `MT4129 ConnectX7"));
    for form in [
        text.clone(),
        text.replace('\t', "  ").replace('\n', "\r\n"),
        format!("[root@ufm ~]# ibnetdiscover\n{text}[root@ufm ~]#"),
        text.replace("[33]", "[33][ext 1]"),
        text[..text.find("caguid").unwrap()].to_owned(),
    ] {
        assert_eq!(read(&form), read(expected));
        assert_eq!(parse(form.as_bytes()), Err(Error::NotANode));
    }
}

#[test]
fn a_name_that_two_hosts_have_joins_no_racks() {
    let mut fabric = fat_tree(1, 2, 1);
    fabric.plug("ubuntu mlx5_0", "leaf-0-0-0");
    fabric.plug("ubuntu mlx5_0", "leaf-0-1-0");
    let (domains, warnings) = Domains::parse(fabric.blocks().concat().as_bytes()).unwrap();
    assert_eq!(domains, read(&fat_tree(1, 2, 1).blocks().concat()));
    assert!(warnings[0].to_string().contains("left out: 2, such as `ubuntu mlx5_0`"));
}

#[test]
fn a_switch_that_all_hosts_share_leaves_their_racks_apart() {
    let mut fabric = fat_tree(1, 2, 1);
    for host in 0..20 {
        fabric.plug(&format!("p0r{}n{} mlx5_9", host / 10, host % 10), "io");
    }
    let domains = read(&fabric.blocks().concat());
    let racks = Vec::from_iter(domains.iter().map(|domain| (&*domain.name, domain.nodes.len())));
    assert_eq!(racks, [("io", 10), ("io.1", 10), ("spine1.0", 0)]);
}

#[test]
fn a_long_chain_of_switches_nests_no_deeper_than_the_limit() {
    let mut fabric = Fabric::default();
    for switch in 1..5000 {
        fabric.cable(&format!("s{}", switch - 1), &format!("s{switch}"));
    }
    for host in 0..70 {
        fabric.plug(&format!("n{host} mlx5_0"), &format!("s{}", host * host));
    }
    let domains = read(&fabric.blocks().concat());
    let top = domains.iter().last().unwrap();
    assert_eq!(top.name, "spine8.0");
    assert!(hosts_by_domain(&domains, Level::Spine).iter().any(|hosts| hosts.len() == 70));
}

#[test]
fn damaged_output_is_refused_by_line() {
    let text = sample(SAMPLE);
    let up_to = |marker: &str| text[..text.rfind(marker).unwrap()].to_owned();
    let port = "[1] \"H-0000000000000b11\"[1] # \"n0 mlx5_0\"\n";
    for (text, message) in [
        (up_to("Switch"), "line 13: the switch S-0000000000000a05 is missing"),
        (up_to("[4]"), "line 37: the switch S-0000000000000a05 is missing, or some of its ports"),
        (up_to("\" lid 4"), "line 46: it needs a GUID"),
        (text.replace("S-0000000000000a02", "S-a02"), "line 18: it needs a GUID"),
        (text.repeat(2), "is listed twice"),
        (text.replace("\"n", "\"localhost"), "adapters: none has its host's name"),
        (up_to("[4]") + &port.repeat(255), "line 42: the switch S-0000000000000a05 has over 255"),
    ] {
        let error = Domains::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "wanted {message:?}, got {error:?}");
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_fat_tree_gives_its_racks_and_pods_in_any_order_and_wherever_its_manager_is(
        pods in 1usize..4,
        racks in 2usize..4,
        rails in 1usize..5,
        manager in prop::sample::select(vec!["leaf-0-0-0", "spine-0-0", "core1"]),
        first_block in any::<prop::sample::Index>(),
    ) {
        let mut fabric = fat_tree(pods, racks, rails);
        fabric.plug("ufm mlx5_0", manager);
        let mut blocks = fabric.blocks();
        let domains = read(&blocks.concat());
        let first_block = first_block.index(blocks.len());
        blocks.rotate_left(first_block);
        prop_assert_eq!(&read(&blocks.concat()), &domains);

        let mut expected_racks = BTreeSet::new();
        let mut expected_spines = BTreeSet::new();
        for pod in 0..pods {
            let hosts_of = |rack| (0..10).map(move |host| format!("p{pod}r{rack}n{host}"));
            expected_racks.extend((0..racks).map(|rack| BTreeSet::from_iter(hosts_of(rack))));
            expected_spines.insert(BTreeSet::from_iter((0..racks).flat_map(hosts_of)));
        }
        expected_spines.insert(expected_racks.iter().flatten().cloned().collect());
        prop_assert_eq!(hosts_by_domain(&domains, Level::Rack), expected_racks);
        prop_assert_eq!(hosts_by_domain(&domains, Level::Spine), expected_spines);
    }

    #[test]
    fn any_cabling_puts_each_host_in_one_rack(
        cables in prop::collection::vec((0..12, 0..12), 0..30),
        adapters in prop::collection::btree_set((0..20, 0..12), 1..50),
    ) {
        let mut fabric = Fabric::default();
        for (a, b) in cables {
            fabric.cable(&format!("s{a}"), &format!("s{b}"));
        }
        for (host, switch) in &adapters {
            fabric.plug(&format!("n{host} mlx5_{switch}"), &format!("s{switch}"));
        }
        let domains = read(&fabric.blocks().concat());
        let mut placed = Vec::from_iter(domains.iter().flat_map(|domain| domain.nodes.clone()));
        placed.sort();
        let hosts = BTreeSet::from_iter(adapters.iter().map(|(host, _)| format!("n{host}")));
        prop_assert_eq!(placed, Vec::from_iter(hosts));
    }
}
