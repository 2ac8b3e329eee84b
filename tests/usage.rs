//! Usage, idle GPUs, expected starts and the lists, through the commands and a real service.

mod support;

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use support::fakes::{Fakes, NVML};
use support::*;

const QUEUES: &str = "\
grace_seconds: 600
queues:
- {name: lab, queues: [{name: vision}, {name: strict, max_idle_seconds: 1}]}
- {name: default}
";

fn allocate(service: &Service, arguments: &str) -> Value {
    service.cli(&format!("allocate {arguments} --format json"), "").json()
}

fn id_of(allocation: &Value) -> &str {
    allocation["id"].as_str().unwrap()
}

fn items(service: &Service, command: &str) -> Vec<Value> {
    let answer = service.cli(&format!("{command} --format json"), "").json();
    answer["items"].as_array().unwrap().clone()
}

#[test]
fn usage_agrees_with_the_history_and_outlasts_a_kill() {
    let mut service = Service::stopped();
    service.start("");
    service.cli("nodes add a - --simulated --model H100", PAIRS).succeeded();
    service.cli("queues load -", QUEUES).succeeded();
    let ended = allocate(&service, "--gpus 4 --queue vision --user =1+1,x");
    allocate(&service, "--gpus 1 --user user-b");
    eventually(|| items(&service, "usage").len() == 2);
    service.client().release(id_of(&ended)).unwrap();
    service.stop(Signal::SIGKILL);
    service.start("");

    let [tenure] = &items(&service, "history --queue lab")[..] else { panic!() };
    let held_ms = tenure["until_ms"].as_f64().unwrap() - tenure["from_ms"].as_f64().unwrap();
    let gpu_seconds = 4.0 * held_ms / 1000.0;
    let [lab] = &items(&service, "usage --by queue --queue lab --since yesterday")[..] else {
        panic!()
    };
    assert_eq!((&lab["name"], &lab["gpu_seconds"]), (&json!("vision"), &json!(gpu_seconds)));
    assert_eq!(lab["simulated_gpu_seconds"], gpu_seconds);
    assert_eq!(items(&service, "usage --by model")[0]["name"], "H100");

    // The allocation that still runs goes on counting.
    let running = || items(&service, "usage --user user-b")[0]["gpu_seconds"].as_f64().unwrap();
    let before = running();
    eventually(|| running() > before);

    let table = service.cli("usage", "").succeeded();
    assert_has(&table, &["USER GPU-HOURS SHARE SIMULATED", "user-b", "GPU-hours in all"]);
    let csv = service.cli("usage --queue lab --format csv", "").succeeded();
    assert_has(&csv, &["user,gpu_hours,gpu_seconds,", "\"'=1+1,x\",", &format!(",{gpu_seconds},")]);
    let days = service.cli("usage --queue lab --step day --since 2d --format csv", "").succeeded();
    assert_eq!(days.lines().count(), 1 + 3, "{days}");

    assert_has(&service.cli("usage --until 1y", "").succeeded(), &["Nothing was used"]);
    assert_has(&service.cli("usage --queue typo", "").stderr, &["there is no queue \"typo\""]);
    assert_has(&service.cli("usage --since 2y", "").stderr, &["is not kept"]);
    service.cli("usage --since 1d --until 2d", "").failed(2, "ends before it starts");
    service.cli("usage --since 1y --step hour", "").failed(2, "the limit is 1000");
    service.cli("usage --since soon", "").failed(2, "give a time such as");
    assert_eq!(service.call("GET", "/v1/usage?by=colour", "").status, 400);
}

#[test]
fn a_fraction_counts_as_that_part_of_a_gpu_beside_its_cores_and_memory() {
    let service = Service::with_node();
    let size = r#"{"cpus": 16, "host_memory_mib": 65536}"#;
    assert_eq!(service.call("PATCH", "/v1/nodes/a", size).status, 200);
    let grant = allocate(&service, "--gpus 1 --gpu-fraction 0.25 --cpus 2 --host-memory-mib 1024");
    allocate(&service, "--gpus 0 --cpus 1 --user user-b");
    eventually(|| items(&service, "usage").len() == 2);
    service.client().release(id_of(&grant)).unwrap();

    let tenure = items(&service, "history --gpu 0").remove(0);
    assert_eq!(tenure["holdings"][0]["gpu_fraction"], 0.25);
    let held_ms = tenure["until_ms"].as_f64().unwrap() - tenure["from_ms"].as_f64().unwrap();
    let [of_fraction, of_cores] = &items(&service, "usage")[..] else { panic!() };
    let rates = [("gpu_seconds", 0.25), ("cpu_seconds", 2.0), ("host_memory_mib_seconds", 1024.0)];
    for (field, rate) in rates {
        assert_eq!(of_fraction[field], f64::round(rate * held_ms) / 1000.0, "{field}");
    }
    assert_eq!((&of_cores["name"], &of_cores["gpu_seconds"]), (&json!("user-b"), &json!(0.0)));
    assert_has(&service.cli("usage", "").succeeded(), &["CPU-HOURS GIB-HOURS"]);
}

#[test]
fn an_idle_allocation_is_shown_and_its_queue_gives_it_notice() {
    let mut service = Service::stopped();
    service.start("");
    service.cli("queues load -", QUEUES).succeeded();
    let state = service.data.path().join("state.yaml");
    fs::write(&state, "utilization: {0: 0, 1: 0, 2: 90, 3: 0}").unwrap();
    let _agent = service.agent("a", &format!("--model H100 --simulated-state {}", state.display()));
    let client = service.client();
    let idle = allocate(&service, "--gpus 2 --queue strict --require model=H100");
    let half_busy = allocate(&service, "--gpus 2 --queue strict");
    allocate(&service, "--gpus 2 --queue strict");
    let last_event = client.events(None, Default::default()).unwrap().next;

    eventually(|| client.node("a").unwrap().idle == [0, 1, 3]);
    let listed = service.cli("list --idle", "").succeeded();
    assert_has(&listed, &["0% idle for", "`max_idle_seconds`", "45% 1 of 2 GPUs idle"]);
    assert_eq!(listed.lines().count(), 1 + 2, "{listed}");
    assert_has(
        &service.call("GET", "/metrics", "").text,
        &["tightknit_idle_gpus 3", r#"tightknit_queue_idle_gpus{queue="strict"} 3"#],
    );
    assert_eq!(client.allocation(id_of(&half_busy)).unwrap().idle_seconds, Some(0));
    let events = client.events(Some(last_event), Default::default()).unwrap().items;
    let [notice] = &events[..] else { panic!("{events:?}") };
    assert_eq!((&*notice.kind, notice.allocation.as_deref()), ("notice", Some(id_of(&idle))));

    client.release(id_of(&idle)).unwrap();
    let explained = service.cli(&format!("explain {}", id_of(&idle)), "").succeeded();
    assert_has(&explained, &["State released", "Cause idle", "its GPUs did no work"]);
    let history = items(&service, "history --gpu 0");
    assert_eq!(history[0]["cause"], "idle");
    assert_has(history[0]["reason"].as_str().unwrap(), &["its GPUs did no work"]);
}

#[test]
fn an_agent_reads_the_utilization_from_nvml() {
    let fakes = Fakes::build(&[NVML]).with_own_uuids();
    fakes.stage("work-0", "80");
    let mut service = Service::stopped();
    service.start("");
    let arguments = format!("agent --node a --service http://{}", service.address);
    let _agent = Process::start(&mut fakes.tightknit(&arguments, "desktop"), "");
    let client = service.client();
    eventually(|| client.node("a").is_ok_and(|node| node.agent.as_deref() == Some("reporting")));
    let id = service.allocate(2).id;
    // A new process makes a report due at once.
    fakes.stage("busy-0", "");
    eventually(|| client.allocation(&id).unwrap().utilization_percent == Some(40));
}

#[test]
fn the_list_has_short_ids_times_and_expected_starts() {
    let service = Service::with_node();
    let running = allocate(&service, "--gpus 8 --max-run-seconds 7200 --user user-a");
    let short_id = running["short_id"].as_str().unwrap();
    let listed = service.cli("list", "").succeeded();
    assert_has(&listed, &["ID STATE QUEUE USER GPUS WHERE AGE LEFT", short_id, "1h5"]);
    assert!(listed.lines().all(|line| line.len() <= 80), "{listed}");

    let first = allocate(&service, "--gpus 8 --max-run-seconds 3600 --wait");
    let second = allocate(&service, "--gpus 8 --wait");
    let end_ms = running["granted_ms"].as_u64().unwrap() + 7_200_000;
    assert_eq!(first["expected_start_ms"], end_ms);
    assert_eq!(second["expected_start_ms"], end_ms + 3_600_000);
    assert_has(&service.cli("list", "").succeeded(), &["expected to start in 2h5"]);
    let explained = service.cli(&format!("explain {}", id_of(&first)), "").succeeded();
    assert_has(&explained, &["Expected start", "in 1h5"]);

    assert_eq!(service.client().renew(short_id).unwrap().id, id_of(&running));
    service.cli(&format!("release {short_id}"), "").succeeded();
    assert_has(&service.cli(&format!("explain {short_id}"), "").succeeded(), &["released"]);

    let page = service.cli("history --limit 1 --format json", "").json();
    assert_eq!(page["items"][0]["allocation"], id_of(&first));
    assert_eq!(page["totals"]["allocations"], 2);
    let rest = service.cli(&format!("history --cursor {}", page["next"].as_str().unwrap()), "");
    let rest = rest.succeeded();
    assert_has(&rest, &[id_of(&running), "2 allocations in all"]);
    assert!(!rest.contains(id_of(&first)), "{rest}");
}

#[test]
fn the_nodes_show_a_silent_agent_and_the_findings_of_the_doctor() {
    let service = Service::with_node();
    assert_has(
        &service.cli("nodes doctor", "").succeeded(),
        &["No node's topology has a finding."],
    );
    let one_link_down = PAIRS.replacen("NV4", "NV3", 2);
    // A node that an agent has registered is silent until its first report.
    assert_eq!(service.call("PUT", "/v1/nodes/b?await_report=true", &one_link_down).status, 201);
    assert_has(&service.cli("nodes", "").succeeded(), &["a open", "b silent"]);

    let local = run(&mut tightknit("doctor - --format json"), &one_link_down).stdout;
    let local: Value = serde_json::from_str(&local).unwrap();
    let summary = local["findings"][0]["summary"].as_str().unwrap();
    assert_has(&service.cli("nodes doctor", "").succeeded(), &["FINDING b ", summary]);
    let first_page = service.call("GET", "/v1/findings?limit=1", "").body;
    assert_eq!(first_page, json!({"items": [], "next": "b"}));
}

#[test]
fn every_route_has_a_readable_id_of_its_own() {
    let document = Service::with_node().call("GET", "/openapi.json", "").body;
    let paths = document["paths"].as_object().unwrap().values();
    let operations = paths.flat_map(|path| path.as_object().unwrap().values());
    let mut ids = std::collections::BTreeSet::new();
    for id in operations.map(|operation| operation["operationId"].as_str().unwrap()) {
        assert!(!id.starts_with("unnamed_"), "name {id} in api/src/routes/openapi_names.rs");
        assert!(ids.insert(id), "two routes have the id {id}");
    }
    assert!(ids.contains("get_usage"));
}
