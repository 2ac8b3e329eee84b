//! The queues' limits, recent usage and dry runs, through the commands and a real service.

mod support;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use support::*;

const QUEUES: &str = "\
backfill_seconds: 300
queues:
- name: org
  guaranteed: 4
  usage_half_life_seconds: 604800
  model_limits: {H100: 2}
  queues:
  - {name: team, max_run_seconds: 3600, max_priority: 5}
- {name: default}
";

fn service_with_queues() -> Service {
    let service = Service::with_node();
    service.cli("queues load -", QUEUES).succeeded();
    service
}

fn allocate(service: &Service, arguments: &str) -> Value {
    service.cli(&format!("allocate {arguments} --format json"), "").json()
}

#[test]
fn a_limit_beyond_the_clusters_size_shows_as_its_ceiling() {
    let queues = "\
queues:
- name: org
  maximum: 64
  queues: [{name: half, maximum: 50%, user_limit: 25%}, {name: all}]
- {name: default, maximum: 50%, user_limit: 20}
";
    let service = Service::with_node();
    service.cli("queues load -", queues).succeeded();
    let list = service.client().queues().unwrap();
    let ceilings = list.items.iter().map(|it| (it.maximum_ceiling, it.user_limit_ceiling));
    assert_eq!(
        ceilings.collect::<Vec<_>>(),
        [(Some(64), None), (Some(32), Some(8)), (Some(64), None), (None, Some(20))]
    );
    assert_eq!(list.items[0].maximum, list.gpus);
}

#[test]
fn the_limits_are_shown_and_enforced() {
    let service = service_with_queues();
    let list = service.client().queues().unwrap();
    let [org, team, _] = &list.items[..] else { panic!("{list:?}") };
    assert_eq!((list.backfill_seconds, team.guaranteed, team.claimable), (300, 0, 4));
    assert_eq!((team.max_run_seconds, team.max_priority), (Some(3600), Some(5)));
    assert_eq!(json!(org.model_limits), json!([{"model": "H100", "maximum": 2, "held": 0}]));
    assert_has(
        &service.cli("queues", "").succeeded(),
        &["0 of 2 H100", "can claim up to 4; runs up to 3600 s; priority up to 5", "up to 300 s"],
    );
    assert_has(
        &service.call("GET", "/metrics", "").text,
        &[
            r#"tightknit_queue_claimable_gpus{queue="team"} 4"#,
            r#"tightknit_queue_model_maximum_gpus{queue="org",model="H100"} 2"#,
            r#"tightknit_queue_model_held_gpus{queue="org",model="H100"} 0"#,
            r#"tightknit_queue_recent_gpu_seconds{queue="team"} 0"#,
        ],
    );

    let ask = |more: &str| service.cli(&format!("allocate --queue team {more}"), "");
    ask("--gpus 1 --priority 6").failed(2, "queue team allows at most 5");
    ask("--gpus 1 --max-run-seconds 3601").failed(2, "queue team allows at most 3600");
    ask("--gpus 3 --require model=H100").failed(1, "of model H100, and queue org may have 2");
    assert_has(&ask("--gpus 1").succeeded(), &["Run limit 3600 s"]);

    // A repeat is compared with what was asked for, without the queue's run limit.
    let first = allocate(&service, "--queue team --gpus 1 --key once");
    assert_eq!(allocate(&service, "--queue team --gpus 1 --key once")["id"], first["id"]);
}

#[test]
fn a_dry_run_says_whom_it_would_preempt_and_preempts_nobody() {
    let service = service_with_queues();
    let borrower = allocate(&service, "--gpus 8 --user bob");
    let id = borrower["id"].as_str().unwrap();

    let arguments = "--gpus 4 --queue team --wait --dry-run";
    let expected = json!({
        "victims": [{"id": id, "queue": "default", "user": "bob", "priority": 0, "total_gpus": 8}],
        "containers": [{"node": "a", "gpus": [0, 1, 2, 3], "simulated": false, "env": {}}],
    });
    assert_eq!(allocate(&service, arguments)["would_preempt"], expected);
    assert_has(
        &service.cli(&format!("allocate {arguments}"), "").succeeded(),
        &[
            &format!("Would preempt {id} (8 GPUs in queue default, priority 0, user bob)"),
            "Would run on a:0,1,2,3",
        ],
    );
    let beyond_the_guarantee = allocate(&service, "--gpus 5 --queue team --wait --dry-run");
    assert_eq!(beyond_the_guarantee.get("would_preempt"), None);
    assert_eq!(service.client().allocation(id).unwrap().notice_seconds, None);
}

#[test]
fn recent_usage_outlasts_a_kill() {
    let mut service = service_with_queues();
    let usage = |service: &Service| service.client().queue_usage("team").unwrap();
    let heavy = allocate(&service, "--gpus 7 --queue team --user heavy");
    let light = allocate(&service, "--gpus 1 --queue team --user light");
    eventually(|| usage(&service).recent_gpu_seconds >= 8);
    for job in [light, heavy] {
        service.client().release(job["id"].as_str().unwrap()).unwrap();
    }
    // A new file puts the usage into the queue's own record, so recovery must read that.
    service.cli("queues load -", &QUEUES.replace("300", "301")).succeeded();
    let before = usage(&service).recent_gpu_seconds;

    service.stop(Signal::SIGKILL);
    service.start("");
    let after = usage(&service);
    assert!((before - 1..=before).contains(&after.recent_gpu_seconds), "{before}, {after:?}");
    let users = Vec::from_iter(after.users.iter().map(|each| each.user.as_deref()));
    assert_eq!(users, [Some("heavy"), Some("light")]);
    assert_has(&service.cli("queues usage team", "").succeeded(), &["USER GPU-HOURS heavy 0."]);

    service.cli("queues usage default", "").failed(2, "give it a `usage_half_life_seconds`");
    service.cli("queues usage nowhere", "").failed(2, "no queue has this name");
}

#[test]
fn yarns_file_loads_with_a_note_of_what_is_left_out() {
    let xml = include_str!("../examples/capacity-scheduler.xml");
    let note = "`acl_submit_applications` of root.research.speech has no counterpart";
    let checked = run(&mut tightknit("queues check - --format json"), xml);
    assert!(checked.stderr.contains(note), "{}", checked.stderr);
    let converted = checked.succeeded();

    let service = Service::with_node();
    let loaded = service.cli("queues load - --format json", xml).json();
    assert!(loaded["notes"].to_string().contains(note), "{loaded}");
    assert_eq!(loaded["items"][1]["name"], "vision");
    assert_eq!(loaded["items"][1]["guaranteed"], 2);
    let reloaded = service.cli("queues load - --format json", &converted).json();
    assert_eq!(reloaded["items"], loaded["items"]);
}
