//! `tightknit measure` on one machine and on loopback, and `doctor` on a whole service.
//! `tests/measure/run` has the cases that need slow links.

mod support;

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;
use support::*;

const FOUR_GPUS: &str = include_str!("../examples/pairs.txt");

#[test]
fn what_one_machine_prints_is_read_by_topo_place_and_doctor() {
    for format in ["table", "json"] {
        let measured = run(&mut tightknit(&format!("measure - --format {format}")), FOUR_GPUS);
        assert_has(&measured.stderr, &["4 simulated GPUs, over host memory"]);
        let printed = measured.succeeded();
        let node = tightknit_topology::parse(printed.as_bytes()).unwrap().topology;
        assert!(node.is_simulated());
        assert!(node.links().all(|(.., link)| link.megabytes_per_second().is_some()), "{printed}");
        assert_has(&run(&mut tightknit("topo -"), &printed).succeeded(), &["measured at"]);
        run(&mut tightknit("place - --gpus 2"), &printed).succeeded();
        assert_has(&run(&mut tightknit("doctor -"), &printed).stdout, &["4 simulated GPUs"]);
    }
    let page = run(&mut tightknit("measure - --format html"), FOUR_GPUS).succeeded();
    assert_has(&page, &["<th>GPU3</th>", "over host memory"]);
}

#[test]
fn two_nodes_are_too_few_to_judge_and_their_figures_outlast_a_restart() {
    let mut service = Service::with_node();
    let _agents = ["b", "c"].map(|node| service.launching_agent(node, ""));
    let report = service.cli("measure", "").succeeded();
    assert_has(
        &report,
        &[
            "not measured: it has no agent that starts ranks",
            "Measured 2 of 3 nodes in 2 rounds, over host memory, on simulated GPUs",
            "too few to judge b, c.",
        ],
    );

    let before = service.client().node("b").unwrap();
    assert!(before.measured.as_ref().unwrap().network.is_some() && !before.slow);
    service.stop(Signal::SIGKILL);
    service.start("");
    assert_eq!(service.client().node("b").unwrap().measured, before.measured);
    let metrics = service.call("GET", "/metrics", "").text;
    assert_has(&metrics, &["tightknit_measured_nodes 2", "slow_nodes{link=\"network\"} 0"]);
}

#[test]
fn a_repaired_node_is_still_due_after_a_restart() {
    let mut service = Service::stopped();
    service.start("");
    let _agents = ["b", "c"].map(|node| service.launching_agent(node, ""));
    service.cli("measure", "").succeeded();
    let tested =
        |service: &Service, node| service.client().node(node).unwrap().measured.unwrap().tested_ms;
    let before = ["b", "c"].map(|node| tested(&service, node));
    service.cli("nodes cordon b", "").succeeded();
    service.cli("nodes uncordon b", "").succeeded();

    service.stop(Signal::SIGKILL);
    service.start("--measure-every 7d");
    eventually(|| tested(&service, "b") != before[0]);
    assert_eq!(tested(&service, "c"), before[1]);
}

#[test]
fn a_bad_request_is_refused_with_its_cause() {
    let service = Service::with_node();
    service.cli("measure --nodes a,nowhere", "").failed(2, "there is no node nowhere");
    service.cli("measure --queue nowhere", "").failed(2, "no queue `nowhere`");
    service.cli("measure --timeout 0", "").failed(2, "from 2 to 3600");
    assert_eq!(service.call("GET", "/v1/measurements/none", "").status, 404);

    // Only the ranks of a test can hand in a result.
    let grant = service.allocate(1);
    let secret = &grant.containers[0].env["TIGHTKNIT_CLIQUE_SECRET"];
    let report = json!({"secret": secret, "result": {"kilobytes_per_second": 1, "pairs": []}});
    let path = format!("/v1/cliques/{}/result", grant.id);
    assert_eq!(service.call("PUT", &path, &report.to_string()).status, 404);
}

#[test]
fn doctor_holds_each_node_beside_the_majority_of_its_kind() {
    let mut service = Service::stopped();
    service.start("");
    let folder = tempfile::tempdir().unwrap();
    let add = |name: &str, matrix: &str| {
        let file = folder.path().join(name);
        fs::write(&file, matrix).unwrap();
        service.cli(&format!("nodes add {name} {}", file.display()), "").succeeded();
    };
    let doctor = format!("doctor --service http://{}", service.address);
    add("a", FOUR_GPUS);
    add("b", &FOUR_GPUS.replace("NV4", "NV2"));
    assert_has(&service.cli(&doctor, "").succeeded(), &["2 nodes, sound."]);

    add("c", FOUR_GPUS);
    let report = service.cli(&doctor, "").failed(1, "1 fault").stdout;
    assert_has(&report, &["== b", "The reference is a", "have NV2 in place of NV4"]);
}
