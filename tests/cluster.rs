//! Gangs, queues and nodes, through the operator's commands and a real service.

mod support;

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use support::*;
use tightknit_client::{State, env};

const RACKS: &str =
    "SwitchName=r0 Nodes=n[0-1]\nSwitchName=r1 Nodes=n[2-3]\nSwitchName=s Switches=r[0-1]\n";
const TEAMS: &str = "\
grace_seconds: 1
queues:
- {name: red, guaranteed: 50%}
- {name: blue, guaranteed: 50%, user_limit: 6}
";

fn two_racks() -> Service {
    let mut service = Service::stopped();
    service.start("");
    service.cli("nodes add n[0-3] - --simulated", PAIRS).succeeded();
    assert_eq!(service.cli("nodes domains -", RACKS).succeeded(), "Loaded 3 domains.\n");
    service
}

fn allocate(service: &Service, arguments: &str) -> (String, Value) {
    let allocation = service.cli(&format!("allocate {arguments} --format json"), "").json();
    (allocation["id"].as_str().unwrap().into(), allocation)
}

#[test]
fn a_gang_lands_in_one_rack_with_one_clique_and_says_why() {
    let service = two_racks();
    allocate(&service, "--gpus 1");
    let dry_run = service.cli("allocate --gpus 8 --containers 2 --dry-run", "").succeeded();
    assert_has(
        &dry_run,
        &["this is a dry run", "16 simulated", "n2:0,1,2,3,4,5,6,7 n3:0", "it lies in rack r1"],
    );

    let (id, gang) = allocate(&service, "--gpus 8 --containers 2");
    let within = 4 * 12_500 + 8 * 125_000 + 16 * 166_667;
    assert_eq!(
        (&gang["level"], &gang["cost"]),
        (&json!("rack"), &json!(2 * within + 64 * 200_000))
    );
    let variable =
        |container: usize, name: &str| gang["containers"][container]["env"][name].as_str().unwrap();
    let mut ranks = Vec::new();
    for container in [0, 1] {
        for rank in variable(container, env::RANKS).split(',') {
            ranks.push(rank.parse::<u8>().unwrap());
        }
    }
    ranks.sort_unstable();
    assert_eq!((ranks, variable(1, env::CLIQUE_SIZE)), (Vec::from_iter(0..16), "16"));

    service
        .cli("allocate --gpus 8 --containers 2", "")
        .failed(1, "room for 1 of 2 containers of 8 GPUs");
    service
        .cli("allocate --gpus 8 --containers 3 --require rack --wait", "")
        .failed(1, "waiting would not help");
    let (waiting, _) = allocate(&service, "--gpus 8 --containers 2 --require rack --wait");
    assert_has(
        &service.cli(&format!("explain {waiting}"), "").succeeded(),
        &["queued", "number 1", "holds the reservation"],
    );
    assert_has(&service.cli("list", "").succeeded(), &["2 containers in r1", "number 1 in line"]);
    assert_eq!(
        service.cli("list --state queued --format json", "").json()["items"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_eq!(service.cli(&format!("release {id}"), "").succeeded(), format!("Released {id}.\n"));
    assert_eq!(service.client().allocation(&waiting).unwrap().state, State::Granted);
}

#[test]
fn a_grant_is_explained_beside_the_ideal_and_the_runner_up() {
    let service = Service::with_node();
    for gpus in [1, 2, 2] {
        service.allocate(gpus);
    }
    let (id, _) = allocate(&service, "--gpus 2 --policy SPREAD");
    assert_has(
        &service.cli(&format!("explain {id}"), "").succeeded(),
        &["Cost 1.0 × ideal", "it costs 1.0 × ideal", "Runner-up a:"],
    );
    let (id, _) = allocate(&service, "--gpus 1 --prefer model=H100,near-nic");
    assert_has(
        &service.cli(&format!("explain {id}"), "").succeeded(),
        &["could not have the preferred model, near_nic"],
    );
}

/// Four GPUs on an NVSwitch, each with a NIC of its own.
const NIC_FOR_EACH_GPU: &str = "\
     GPU0 GPU1 GPU2 GPU3 mlx5_0 mlx5_1 mlx5_2 mlx5_3
GPU0 X    NV18 NV18 NV18 PIX    SYS    SYS    SYS
GPU1 NV18 X    NV18 NV18 SYS    PIX    SYS    SYS
GPU2 NV18 NV18 X    NV18 SYS    SYS    PIX    SYS
GPU3 NV18 NV18 NV18 X    SYS    SYS    SYS    PIX
mlx5_0 PIX SYS SYS SYS X SYS SYS SYS
mlx5_1 SYS PIX SYS SYS SYS X SYS SYS
mlx5_2 SYS SYS PIX SYS SYS SYS X SYS
mlx5_3 SYS SYS SYS PIX SYS SYS SYS X
";

#[test]
fn a_lopsided_gang_names_its_nics_and_its_bottleneck_although_it_costs_less() {
    let mut service = Service::stopped();
    service.start("");
    service.cli("nodes add n[0-1] - --simulated", NIC_FOR_EACH_GPU).succeeded();
    let even = service.cli("allocate --gpus 1 --containers 6 --dry-run", "").succeeded();
    assert_has(&even, &["Cost 1.0 × ideal", "reaches 3 NICs"]);

    let (_, small) = allocate(&service, "--gpus 2 --node n1");
    assert_eq!((small.get("bottleneck"), small["containers"][0].get("nics")), (None, None));
    let (id, gang) = allocate(&service, "--gpus 1 --containers 6");
    assert!(gang["cost"].as_u64() < gang["ideal_cost"].as_u64());
    assert_eq!(gang["bottleneck"], json!({"node": "n1", "nics": 2, "assumed": false}));
    assert_eq!(gang["ideal_nics"], 3);
    for container in gang["containers"].as_array().unwrap() {
        assert_eq!(container["nics"], json!([format!("mlx5_{}", container["gpus"][0])]));
    }

    let words =
        ["narrower bottleneck than ideal", "n1 reaches 2 NICs, against 3 in an empty cluster"];
    assert_eq!([&gang["versus_ideal"], &gang["limited_by"]], words);
    assert_has(&service.cli("list", "").succeeded(), &words);
    let explained = service.cli(&format!("explain {id}"), "").succeeded();
    assert_has(&explained, &words);
    assert_has(&explained, &["n1:3 via mlx5_3"]);
    assert!(!explained.contains(&gang["cost"].to_string()), "{explained}");
}

#[test]
fn labels_cordons_and_drains_steer_jobs_and_outlast_a_kill() {
    let mut service = two_racks();
    service.cli("nodes label n3 pool=a old=1", "").succeeded();
    service.cli("nodes label n3 old-", "").succeeded();
    service.cli("nodes cordon n[0-1] --note firmware", "").succeeded();
    let (id, grant) = allocate(&service, "--gpus 2 --require label:pool=a,nvlink");
    assert_eq!(grant["place"], "n3");
    service.cli("nodes drain n3 --grace-seconds 3600", "").succeeded();
    service.stop(Signal::SIGKILL);
    service.start("");

    let table = service.cli("nodes", "").succeeded();
    assert_has(
        &table,
        &[
            "n0 cordoned 8 simulated",
            "r0 < s firmware",
            "n3 draining 8 simulated 2,3,4,5,6,7 1 r1 < s pool=a",
        ],
    );
    assert!(service.client().allocation(&id).unwrap().notice_seconds.unwrap() > 3000);
    service.cli("allocate --gpus 8 --containers 2", "").failed(1, "3 are cordoned");
    service
        .cli("nodes remove n[2-3]", "")
        .failed(1, "stopped after 1 node at node n3: allocation ");
    service.client().release(&id).unwrap();
    assert_eq!(
        service.cli("nodes list n3 --format json", "").json()["items"][0]["state"],
        "drained"
    );
    assert_has(&service.cli("nodes uncordon n0", "").succeeded(), &["n0 open"]);
}

#[test]
fn a_lent_share_is_taken_back_and_the_preempted_job_is_stopped() {
    let service = Service::with_node();
    service.cli("queues load -", TEAMS).succeeded();
    let mut job = Process::start(
        &mut service.caller("run --gpus 6 --node a --queue red -- /bin/sleep 600"),
        "",
    );
    eventually(|| service.client().queues().unwrap().items[0].held == 6 || job.has_ended());
    assert_has(
        &service.cli("queues", "").succeeded(),
        &["red 4 8 6 2 -", "blue 4 8 6 0 0 -", "1 s of notice"],
    );
    service
        .cli("allocate --gpus 7 --queue blue --user audio --wait", "")
        .failed(1, "user audio in queue blue may have 6");
    service
        .cli("queues load -", "queues: [{name: blue}]")
        .failed(1, "queue red has live allocations");

    let (_, grant) = allocate(&service, "--gpus 4 --queue blue --until-granted 100");
    assert_eq!(grant["state"], "granted");
    job.finish().failed(143, "takes back a share that it lent");
}

#[test]
fn a_request_that_is_given_up_leaves_the_line() {
    let service = Service::with_node();
    service.allocate(8);
    service
        .cli("allocate --gpus 1 --until-granted 0", "")
        .failed(1, "left the line after 0 s: 0 of 1 nodes fit");
    let waiting = || service.client().queues().unwrap().items[0].waiting;
    assert_eq!(waiting(), 0);
    let caller = Process::start(&mut service.caller("allocate --gpus 1 --until-granted 600"), "");
    eventually(|| waiting() == 1);
    caller.signal(Signal::SIGINT);
    caller.finish().failed(1, "left the line");
    assert_eq!(waiting(), 0);
}

#[test]
fn sighup_reloads_the_files_and_a_bad_one_changes_nothing() {
    let mut service = Service::stopped();
    let files = tempfile::tempdir().unwrap();
    let queues = files.path().join("queues.yaml");
    let domains = files.path().join("topology.conf");
    let arguments = format!("--queues {} --domains {}", queues.display(), domains.display());
    fs::write(&domains, RACKS).unwrap();
    fs::write(&queues, TEAMS.replace("50%, user", "60%, user")).unwrap();
    run(&mut service.command(&arguments), "")
        .failed(2, "queues.yaml: line 4: `blue` and the queues beside it");
    fs::write(&queues, TEAMS).unwrap();
    service.start(&arguments);
    let first_queue = |service: &Service| service.client().queues().unwrap().items.remove(0).name;

    fs::write(&queues, TEAMS.replace("red", "green")).unwrap();
    service.signal(Signal::SIGHUP);
    eventually(|| first_queue(&service) == "green");
    fs::write(&queues, TEAMS).unwrap();
    fs::write(&domains, "SwitchName=a Switches=b\nSwitchName=b Switches=a\n").unwrap();
    service.signal(Signal::SIGHUP);
    eventually(|| service.log().contains("the settings stay as they were"));
    assert_has(&service.log(), &["topology.conf: line "]);
    service.stop(Signal::SIGTERM).succeeded();
    service.start("");
    assert_eq!(first_queue(&service), "green");
    assert_eq!(service.call("GET", "/v1/domains", "").body["domains"].as_array().unwrap().len(), 3);
}

#[test]
fn mistakes_name_their_fix() {
    let service = Service::with_node();
    for (arguments, input, code, cause) in [
        ("allocate --gpus 1 --require row", "", 2, "give nvlink, socket, node, rack"),
        ("allocate --gpus 1 --require rack,spine", "", 2, "given already"),
        ("allocate --gpus 1 --require memory-mib=80G", "", 2, "a whole number of MiB"),
        ("allocate --gpus 1 --require model=H100", "", 1, "1 has no GPU of model H100"),
        ("allocate --gpus 1 --queue red", "", 2, "set the queue to one of default"),
        ("list --queue red", "", 2, "there is no queue"),
        ("queues check -", "{queues: [{name: a, guarantee: 8}]}", 2, "unknown field `guarantee`"),
        ("explain nothing", "", 2, "no allocation has this id"),
        ("release ../nodes/a", "", 2, "no allocation has this id"),
        ("nodes cordon b", "", 2, "node b: no node has this name"),
        ("nodes cordon n[1-", "", 2, "n[1-"),
        ("nodes label a pool", "", 2, "write NAME=VALUE"),
        (
            "queues load -",
            "queues:\n- name: a\n  maximum: lots\n",
            2,
            "standard input is not loaded: line 3: `maximum` is `lots`",
        ),
        ("queues check -", "queues:\n- name: a\n- name: a\n", 2, "line 3: `a` is defined twice"),
    ] {
        service.cli(arguments, input).failed(code, cause);
    }
    Service::stopped().cli("list", "").failed(1, "start it with `tightknit serve`");
}

#[test]
fn nodes_bring_their_domains_and_a_gang_spans_zones_only_if_it_may() {
    let labels = "--domain-labels rack=tor,zone=hall";
    let mut service = Service::stopped();
    service.start(labels);
    service.cli("nodes add n[0-1] - --simulated", PAIRS).succeeded();
    service.cli("nodes label n[0-1] hall=west", "").succeeded();
    let _agent = service.agent("n2", "--labels tor=t2,hall=east");
    service.stop(Signal::SIGKILL);
    service.start(labels);
    assert_eq!(service.client().node("n2").unwrap().domains, ["t2", "east"]);
    let east = service.call("GET", "/v1/overview?domain=east", "").body;
    assert_eq!([&east["total"]["level"], &east["domains"][0]["level"]], ["zone", "rack"]);

    let gang = |options: &str| service.cli(&format!("allocate --gpus 8 --dry-run {options}"), "");
    assert_has(&gang("--containers 2").succeeded(), &["it lies in zone west"]);
    assert_has(&gang("--containers 3").stderr, &["0 of 2 zones hold"]);
    assert_has(&gang("--containers 3 --span-zones").succeeded(), &["it spans the cluster"]);
}

#[test]
fn an_agent_sets_only_labels_that_name_domains() {
    let service = two_racks();
    for (query, problem) in [
        ("await_report=true&labels=pool=a", "the label `pool` names no domain"),
        ("await_report=true&labels=west", "give `labels` as KEY=VALUE"),
        ("labels=nvidia.com/gpu.clique=a", "only with `await_report`"),
    ] {
        let reply = service.call("PUT", &format!("/v1/nodes/new?{query}"), PAIRS);
        assert_has(reply.body["detail"].as_str().unwrap(), &[problem]);
        assert!(service.client().node("new").is_err());
    }
}
