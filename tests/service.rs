//! The REST interface of the real binary, across restarts.

mod support;

use std::collections::HashSet;
use std::fs;
use std::net::TcpListener;
use std::thread;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use support::*;
use tightknit_client::{AllocationRequest, Error, State, env};

fn code(error: Error) -> String {
    let Error::Refused(problem) = error else { panic!("{error}") };
    problem.code
}

#[test]
fn a_grant_is_made_shown_listed_and_released() {
    let service = Service::with_node();
    assert_eq!(service.call("GET", "/healthz", "").status, 200);
    assert_eq!(service.call("PUT", "/v1/nodes/a", PAIRS).status, 200);

    let created = service.call(
        "POST",
        "/v1/allocations",
        r#"{"gpus": 2, "containers": 1, "queue": "default"}"#,
    );
    let mut grant = created.body;
    let id = grant["id"].as_str().unwrap().to_owned();
    let secret = &grant["containers"][0]["env"][env::CLIQUE_SECRET];
    let environment = json!({
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "TIGHTKNIT_GPUS": "0,1",
        "TIGHTKNIT_URL": format!("http://{}", service.address),
        "TIGHTKNIT_CLIQUE": id,
        "TIGHTKNIT_CLIQUE_SECRET": secret,
        "TIGHTKNIT_CLIQUE_SIZE": "2",
        "TIGHTKNIT_LINK_WEIGHTS": "0:12500",
        "TIGHTKNIT_RANKS": "0,1",
    });
    let container = json!({"node": "a", "gpus": [0, 1], "simulated": false, "env": environment});
    let expected = json!({
        "id": id, "state": "granted", "revision": grant["revision"], "short_id": id[10..],
        "submitted_ms": grant["granted_ms"], "granted_ms": grant["granted_ms"].as_u64().unwrap(),
        "queue": "default", "priority": 0, "total_gpus": 2,
        "cost": 12_500, "optimal": true, "level": "nvlink", "place": "a", "ideal_cost": 12_500,
        "versus_ideal": "1.0 × ideal", "containers": [container],
    });
    assert_eq!((created.status, &grant), (201, &expected));

    let path = format!("/v1/allocations/{id}");
    assert_eq!(service.call("GET", &path, "").body, grant);
    grant["containers"][0]["env"].as_object_mut().unwrap().remove(env::CLIQUE_SECRET);
    assert_eq!(
        service.call("GET", "/v1/allocations", "").body,
        json!({"items": [grant], "next": null})
    );
    assert_eq!([(); 2].map(|()| service.call("DELETE", &path, "").status), [204, 204]);
    let released = service.call("GET", &path, "").body;
    assert_eq!((&released["state"], &released["containers"]), (&json!("released"), &json!([])));
    assert_eq!(service.call("GET", "/v1/allocations", "").body["items"], json!([]));
}

#[test]
fn jobs_of_1_2_and_1_gpus_leave_a_socket_whole() {
    let service = Service::with_node();
    let sets = [1, 2, 1, 4].map(|gpus| service.allocate(gpus).containers[0].gpus.clone());
    assert_eq!(sets, [vec![0], vec![2, 3], vec![1], vec![4, 5, 6, 7]]);
}

#[test]
fn gpus_with_uuids_are_granted_by_uuid() {
    let mut service = Service::stopped();
    service.start("--weights hadoop --advertise-url http://scheduler.example:1/");
    let node =
        "simulated: true\ngpus: [{uuid: GPU-a}, {uuid: GPU-b}]\nlinks: [[X, NV2], [NV2, X]]\n";
    assert_eq!(service.call("PUT", "/v1/nodes/a", node).status, 201);
    assert_eq!(service.call("PUT", "/v1/nodes/b", node).body["code"], "uuid_taken");
    let grant = service.allocate(2);
    let variables = ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", env::SIMULATED, env::URL];
    let values = variables.map(|name| grant.containers[0].env[name].as_str());
    assert_eq!(
        (grant.cost, values),
        (Some(80), ["GPU-a,GPU-b", "GPU-a,GPU-b", "1", "http://scheduler.example:1"])
    );
}

#[test]
fn every_refusal_is_a_problem_that_names_its_cause_and_changes_nothing() {
    let service = Service::with_node();
    let allocate = |body| ("POST", "/v1/allocations", body);
    let huge = format!(r#"{{"queue": "{}"}}"#, "x".repeat(70_000));
    for ((method, path, body), status, cause) in [
        (allocate(r#"{"gpus": 9}"#), 409, "0 of 1 nodes fit: 1 has under 9 free GPUs"),
        (allocate(r#"{"gpus": 4, "require": "nvlink"}"#), 409, "1 has no NVLink set of 4"),
        (allocate(r#"{"gpus": 9, "wait": true}"#), 409, "waiting would not help"),
        (allocate(r#"{"gpus": 0}"#), 422, "`gpus` is 0"),
        (allocate(r#"{"gpus": -1}"#), 422, "gpus: invalid value"),
        (allocate(r#"{"gpus": 1, "polcy": "pack"}"#), 422, "unknown field `polcy`"),
        (allocate(r#"{"gpus": 1, "gpus": 2}"#), 422, "duplicate field `gpus`"),
        (allocate(r#"{"gpus": 1, "require": "row"}"#), 422, "expected one of `nvlink`, `socket`"),
        (allocate(r#"{"gpus": 1, "require": {"modle": "A"}}"#), 422, "unknown field `modle`"),
        (allocate(r#"{"gpus": 1, "prefer": "socket"}"#), 422, "always preferred"),
        (allocate(r#"{"gpus": 1, "hold_out_seconds": 5}"#), 422, "add `wait`"),
        (allocate(r#"{"gpus": 8, "containers": 2}"#), 409, "room for 1 of 2 containers"),
        (("PATCH", "/v1/nodes/a", r#"{"state": "asleep"}"#), 422, "`state` must be"),
        (("PUT", "/v1/queues", "queues:\n- name: a b\n"), 422, "line 2"),
        (allocate(r#"{"gpus": 1, "containers": 0}"#), 422, "`containers` is 0"),
        (allocate(r#"{"gpus": 1, "queue": "other"}"#), 422, "set the queue to one of default"),
        (allocate(r#"{"gpus": 1, "ttl_seconds": 0}"#), 422, "`ttl_seconds` is 0"),
        (allocate(r#"{"gpus": 1"#), 400, "bad JSON"),
        (allocate(r#"{"gpus": 1, "require": ["nvlink"]}"#), 422, "expected a word"),
        (("PUT", "/v1/nodes/a", &PAIRS.replace('\n', "")), 422, "use --data-binary"),
        (("DELETE", "/v1/nodes/b", ""), 404, "no node has this name"),
        (allocate("[1]"), 400, "must be a JSON object"),
        (allocate(&huge), 413, "limit of 64 KiB"),
        (("PUT", "/v1/nodes/a", &PAIRS[..200]), 422, "cut off"),
        (("PUT", "/v1/nodes/a%0Ab", PAIRS), 422, "a node's name must be"),
        (("PUT", "/v1/nodes/%FF", PAIRS), 400, "UTF-8"),
        (("GET", "/v1/allocations/none", ""), 404, "no allocation has this id"),
        (("DELETE", "/v1/allocations/none", ""), 404, "no allocation has this id"),
        (("GET", "/v1/allocations?cursor=x", ""), 400, "`cursor` must be"),
        (("GET", "/v1/allocations?cusor=1", ""), 400, "unknown field `cusor`"),
        (("POST", "/v1/allocations/none/renew", r#"{"ttl_seconds": 9}"#), 422, "takes no body"),
        (("GET", "/v2", ""), 404, "no such route"),
        (("PUT", "/v1/allocations", ""), 405, "does not take PUT"),
    ] {
        let reply = service.call(method, path, body);
        assert_eq!(
            (reply.status, reply.content_type.as_str()),
            (status, "application/problem+json"),
            "{cause}"
        );
        assert!(reply.body["detail"].as_str().unwrap().contains(cause), "{}", reply.body);
    }
    assert_eq!(service.allocate(8).cost, Some(4 * 12_500 + 8 * 125_000 + 16 * 166_667));
}

#[test]
fn what_was_acknowledged_survives_a_kill() {
    let mut service = Service::with_node();
    let client = service.client();
    let mut waiting = AllocationRequest::new(4);
    waiting.wait = Some(true);
    let first = client.allocate(&AllocationRequest::new(6), Some("first")).unwrap();
    let second = client.allocate(&waiting, None).unwrap();
    assert_eq!(
        (second.state, second.reason.as_deref()),
        (
            State::Queued,
            Some("0 of 1 nodes fit: 1 has under 4 free GPUs; it holds the reservation on a")
        )
    );

    let log = service.stop(Signal::SIGKILL).stderr;
    assert!(
        log.contains(&first.id) && !log.contains(&first.containers[0].env[env::CLIQUE_SECRET]),
        "{log}"
    );
    // Other weights must not move a running job.
    service.start("--weights hadoop");
    let client = service.client();
    let mut repeated = client.allocate(&AllocationRequest::new(6), Some("first")).unwrap();
    let weights = first.containers[0].env[env::LINK_WEIGHTS].clone();
    let new_weights = repeated.containers[0].env.insert(env::LINK_WEIGHTS.into(), weights);
    assert!(new_weights.unwrap().starts_with("0:60,200"));
    assert_eq!(repeated, first);
    assert_eq!(
        code(client.allocate(&AllocationRequest::new(1), Some("first")).unwrap_err()),
        "key_reused"
    );
    assert_eq!(client.allocation(&second.id).unwrap(), second);
    client.release(&first.id).unwrap();
    assert_eq!(client.allocation(&second.id).unwrap().containers[0].gpus, [0, 1, 2, 3]);
    service.stop(Signal::SIGTERM).succeeded();
}

#[test]
fn only_an_idle_node_can_be_removed() {
    let mut service = Service::with_node();
    let grant = service.allocate(1);
    assert_eq!(code(service.client().remove_node("a").unwrap_err()), "gpu_in_use");
    service.client().release(&grant.id).unwrap();
    service.client().remove_node("a").unwrap();
    service.stop(Signal::SIGKILL);
    service.start("");
    assert_eq!(service.call("PUT", "/v1/nodes/a", PAIRS).status, 201);
}

#[test]
fn concurrent_callers_never_share_a_gpu_and_pages_list_them_all() {
    let service = Service::with_node();
    for node in 1..15 {
        service.call("PUT", &format!("/v1/nodes/n{node}"), PAIRS);
    }
    let client = service.client();
    let ask = || {
        (0..20)
            .filter_map(|_| client.allocate(&AllocationRequest::new(1), None).ok())
            .collect::<Vec<_>>()
    };
    let grants: Vec<_> = thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(ask)).map(|caller| caller.join().unwrap()).concat()
    });
    let gpus: HashSet<_> = grants
        .iter()
        .map(|grant| (&grant.containers[0].node, grant.containers[0].gpus[0]))
        .collect();
    assert_eq!((grants.len(), gpus.len()), (120, 120));

    let first = client.allocations(None).unwrap();
    let last = client.allocations(Some(&first.next.unwrap())).unwrap();
    let listed: HashSet<_> = first.items.iter().chain(&last.items).map(|item| &item.id).collect();
    assert_eq!((listed, last.next), (grants.iter().map(|grant| &grant.id).collect(), None));
}

#[test]
fn an_expired_lease_holds_its_gpus_until_released() {
    let service = Service::with_node();
    let client = service.client();
    let leased = |gpus, seconds| {
        let mut request = AllocationRequest::new(gpus);
        request.ttl_seconds = Some(seconds);
        client.allocate(&request, None).unwrap().id
    };
    let short = leased(7, 1);
    let long = leased(1, 3600);
    eventually(|| client.allocation(&short).unwrap().state == State::Expired);
    assert_eq!(client.renew(&long).unwrap().state, State::Granted);
    assert_eq!(code(client.renew(&short).unwrap_err()), "not_granted");
    assert_eq!(service.call("POST", "/v1/allocations", r#"{"gpus": 1, "wait": true}"#).status, 202);
    client.release(&short).unwrap();
    assert!(
        client.allocations(None).unwrap().items.iter().all(|item| item.state == State::Granted)
    );
}

#[test]
fn a_pause_of_the_service_does_not_count_against_a_lease() {
    let service = Service::with_node();
    let mut request = AllocationRequest::new(1);
    request.ttl_seconds = Some(5);
    let id = service.client().allocate(&request, None).unwrap().id;
    service.signal(Signal::SIGSTOP);
    thread::sleep(std::time::Duration::from_secs(6));
    service.signal(Signal::SIGCONT);
    assert_eq!(service.client().renew(&id).unwrap().state, State::Granted);
}

#[test]
fn a_notice_keeps_what_was_left_of_it_through_a_pause_and_a_restart() {
    const GRACE_SECONDS: u64 = 3600;
    const OUTAGE: std::time::Duration = std::time::Duration::from_secs(4);
    let mut service = Service::with_node();
    let id = service.allocate(1).id;
    let start = std::time::Instant::now();
    let drain = format!(r#"{{"state": "draining", "grace_seconds": {GRACE_SECONDS}}}"#);
    assert_eq!(service.call("PATCH", "/v1/nodes/a", &drain).status, 200);
    let seconds_used = |service: &Service| {
        GRACE_SECONDS - service.client().allocation(&id).unwrap().notice_seconds.unwrap()
    };
    eventually(|| seconds_used(&service) >= 5);

    service.signal(Signal::SIGSTOP);
    thread::sleep(OUTAGE);
    service.signal(Signal::SIGCONT);
    let used = seconds_used(&service);
    let running_time = start.elapsed() - OUTAGE;
    assert!((4..=running_time.as_secs() + 1).contains(&used), "{used} of {running_time:?}");

    service.stop(Signal::SIGKILL);
    thread::sleep(OUTAGE);
    service.start("");
    let used = seconds_used(&service);
    let running_time = start.elapsed() - 2 * OUTAGE;
    assert!((3..=running_time.as_secs() + 1).contains(&used), "{used} of {running_time:?}");
}

#[test]
fn a_service_that_cannot_start_says_why_and_changes_nothing() {
    let mut service = Service::stopped();
    let squatter = TcpListener::bind(&service.address).unwrap();
    run(&mut service.command(""), "").failed(2, "Address already in use");
    drop(squatter);
    run(tightknit("serve --listen 0.0.0.0:0 --data-dir").arg(service.data.path()), "")
        .failed(2, "--allow-unauthenticated");
    assert_eq!(fs::read_dir(&service.data).unwrap().count(), 0);

    service.start("");
    service.call("PUT", "/v1/nodes/a", PAIRS);
    service.allocate(2);
    run(tightknit("serve --listen 127.0.0.1:0 --data-dir").arg(service.data.path()), "")
        .failed(2, "another service is using");
    service.stop(Signal::SIGINT).succeeded();

    let file = service.data.path().join("tightknit.redb");
    let whole = fs::read(&file).unwrap();
    let mut moved_grant = whole.clone();
    // Change each stored grant of GPUs 0 and 1 into one of GPUs 0 and 3.
    let grant = br#""gpus":[0,1]"#;
    for (at, bytes) in whole.windows(grant.len()).enumerate() {
        if bytes == grant {
            moved_grant[at + 10] = b'3';
        }
    }
    assert!(moved_grant != whole);
    for damaged in [&[], &whole[..whole.len() / 2], &[7; 10_000], &moved_grant] {
        fs::write(&file, damaged).unwrap();
        run(&mut service.command(""), "").failed(2, "the store is damaged");
        assert_eq!(fs::read(&file).unwrap().len(), damaged.len());
    }
}

#[test]
fn a_busy_node_does_not_hide_that_a_request_never_fits() {
    let service = Service::with_node();
    let grant = service.call("POST", "/v1/allocations", r#"{"gpus": 6, "ttl_seconds": 300}"#);
    assert_eq!(grant.body["ttl_seconds"], 300);
    let is_hopeless = |request| {
        let detail = &service.call("POST", "/v1/allocations", request).body["detail"];
        detail.as_str().unwrap().contains("waiting would not help")
    };
    assert!(is_hopeless(r#"{"gpus": 4, "require": "nvlink"}"#));
    assert!(!is_hopeless(r#"{"gpus": 4}"#));
}

#[test]
fn unknown_fields_are_ignored_from_agents_and_refused_from_people() {
    let service = Service::with_node();
    let topology = r#"{"cpus": 64, "gpus": [{"mig": []}], "links": [["X"]]}"#;
    let refusal = service.call("PUT", "/v1/nodes/b", topology);
    assert_eq!(refusal.status, 422);
    assert!(refusal.text.contains("unknown field `cpus`"), "{}", refusal.text);
    assert_eq!(service.call("PUT", "/v1/nodes/b?await_report=true", topology).status, 201);

    let fault = json!({"gpu": 7, "reason": "hot", "xid": 48});
    let report = json!({"launch_address": "a", "faults": [fault], "cpus": 64});
    assert_eq!(service.call("PUT", "/v1/nodes/a/report", &report.to_string()).status, 204);
    assert_eq!(service.client().node("a").unwrap().faults[0].reason, "hot");

    let launch = format!("/v1/allocations/{}/launch", service.allocate(2).id);
    let refusal = service.call("PUT", &launch, r#"{"command": ["true"], "directry": "/"}"#);
    assert_eq!(refusal.status, 422);
    let detail = "directry: unknown field `directry`, expected one of `command`, `env`, \
                  `directory`, `grace_seconds` at line 1 column 32";
    assert_eq!(refusal.body["detail"], detail);
    assert_eq!(service.call("PUT", &launch, r#"{"command": ["true"]}"#).status, 204);
}

/// Calls a route as an agent that states these capabilities, or with `None` states nothing.
fn as_agent(
    service: &Service,
    capabilities: Option<&str>,
    method: &str,
    path: &str,
    body: &str,
) -> (u16, Value) {
    let headers = Vec::from_iter(capabilities.map(|list| ("Tightknit-Capabilities", list)));
    let reply = service.call_with(&headers, method, path, body);
    (reply.status, reply.body)
}

/// Reports for a node as an agent that starts ranks. Returns the status.
fn report_launcher(service: &Service, node: &str, capabilities: Option<&str>) -> u16 {
    let path = format!("/v1/nodes/{node}/report");
    let report = json!({"instance": "1", "launch_address": node}).to_string();
    as_agent(service, capabilities, "PUT", &path, &report).0
}

const LAUNCH_WITH_ENV: &str = r#"{"command": ["true"], "env": {"A": "1"}}"#;

#[test]
fn a_launch_goes_only_to_agents_with_the_capabilities_that_it_needs() {
    let mut service = Service::with_node();
    service.call("PUT", "/v1/nodes/b", PAIRS);
    assert_eq!(report_launcher(&service, "a", Some("launch.env,from.the_future")), 204);
    assert_eq!(report_launcher(&service, "b", Some("not a list")), 400);
    assert_eq!(report_launcher(&service, "b", Some("launch.directory")), 204);
    let gang = service.call("POST", "/v1/allocations", r#"{"gpus": 8, "containers": 2}"#).body;
    let launch = format!("/v1/allocations/{}/launch", gang["id"].as_str().unwrap());

    // The capabilities are stored, so they hold before the agents have reported again.
    service.stop(Signal::SIGKILL);
    service.start("");
    let refusal = service.call("PUT", &launch, LAUNCH_WITH_ENV);
    assert_eq!(refusal.status, 409);
    assert_eq!(refusal.body["code"], "agent_too_old");
    let detail = "the agent of node b lacks launch.env, which this launch needs; upgrade \
                  `tightknit agent` on that node";
    assert_eq!(refusal.body["detail"], detail);
    assert_eq!(service.call("GET", "/v1/nodes/a/work", "").body["tasks"], json!([]));

    // An agent that states nothing can do what the first release could.
    assert_eq!(report_launcher(&service, "b", None), 204);
    assert_eq!(service.call("PUT", &launch, LAUNCH_WITH_ENV).status, 204);
    let (_, work) = as_agent(&service, None, "GET", "/v1/nodes/b/work", "");
    assert_eq!(work["tasks"][0]["launch"]["env"], json!({"A": "1"}));
    assert_eq!(work["tasks"][0]["stop"], false);
}

#[test]
fn an_agent_that_replaces_a_more_capable_one_gets_a_stop_order_and_no_command() {
    let service = Service::with_node();
    assert_eq!(report_launcher(&service, "a", Some("launch.env")), 204);
    let id = service.allocate(2).id;
    let launch = format!("/v1/allocations/{id}/launch");
    assert_eq!(service.call("PUT", &launch, LAUNCH_WITH_ENV).status, 204);

    let (_, work) = as_agent(&service, Some("launch.directory"), "GET", "/v1/nodes/a/work", "");
    let task = &work["tasks"][0];
    assert_eq!(task["allocation"], id);
    assert_eq!(task["stop"], true);
    assert_eq!(task["launch"]["command"], json!([]));
    assert_eq!(task["launch"]["env"], json!({}));
}
