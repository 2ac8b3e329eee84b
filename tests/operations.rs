//! What an operator relies on: settings, logs, events, the audit trail, metrics, and backups.

mod support;

use std::fs;
use std::io::{BufRead, BufReader};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use support::*;
use tightknit_client::{AllocationRequest, AuditQuery, Error, State};

/// The kinds of the events after an id.
fn kinds(service: &Service, after: u64) -> Vec<String> {
    let page = service.client().events(Some(after), Duration::ZERO).unwrap();
    page.items.into_iter().map(|event| event.kind).collect()
}

#[test]
fn a_flag_overrides_a_variable_and_a_variable_overrides_the_file() {
    let service = Service::stopped();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("serve.yaml");
    fs::write(folder.path().join("queues.yaml"), "queues: [{name: own}]").unwrap();
    let settings = "listen: 0.0.0.0:1\r\ndata-dir: state\r\nqueues: queues.yaml\r\n\
                    weights: hadoop\r\nmax_connections: 70\r\nlog_format: text\r\n";
    fs::write(&file, format!("\u{FEFF}{settings}allow_unauthenticated: false\r\ntokens:\r\n"))
        .unwrap();
    let mut command = tightknit(&format!("serve --listen {}", service.address));
    command
        .env("TIGHTKNIT_CONFIG", &file)
        .env("TIGHTKNIT_LISTEN", "0.0.0.0:2")
        .env("TIGHTKNIT_MAX_CONNECTIONS", "80");
    let mut process = Process::start(&mut command, "");
    eventually(|| process.log().contains("listening") || process.has_ended());
    assert!(
        process
            .log()
            .contains(&format!("listening on http://{} max_connections=80", service.address)),
        "{}",
        process.log()
    );
    assert!(
        service.client().queues().unwrap().items[0].name == "own"
            && folder.path().join("state/tightknit.redb").exists()
    );

    for (settings, cause) in [
        ("lisen: a", "serve.yaml: `lisen`: there is no such setting; there are listen,"),
        ("max_connections: lots", "`max_connections`: invalid value 'lots'"),
        ("allow_unauthenticated: perhaps", "`allow_unauthenticated`: invalid value 'perhaps'"),
        ("listen: {port: 1}", "`listen`: give one value"),
        ("listen: a\nlisten: b", "line 2"),
        ("listen: 0.0.0.0:0\ndata_dir: state", "add --tokens FILE"),
        ("store: etcd://audio:secret@127.0.0.1\nlisten: 127.0.0.1:0", "not in the URL"),
    ] {
        fs::write(&file, settings).unwrap();
        run(tightknit("serve --config").arg(&file), "").failed(2, cause);
    }
}

#[test]
fn the_log_is_json_and_follows_a_request_by_its_id() {
    let mut service = Service::with_node();
    let request = r#"{"gpus": 2, "user": "a\"b"}"#;
    let headers = [("X-Request-Id", "trace-1")];
    let reply = service.call_with(&headers, "POST", "/v1/allocations", request);
    let id = reply.body["id"].clone();
    let log = service.stop(Signal::SIGTERM).stderr;
    let lines =
        Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let line = lines.iter().find(|line| line["request_id"] == "trace-1").unwrap();
    assert_eq!(
        [&line["message"], &line["allocation"], &line["gpus"], &line["user"]],
        [&json!("granted"), &id, &json!("a:0,1"), &json!("a\"b")]
    );
}

#[test]
fn a_long_poll_returns_with_the_grant_and_does_not_hold_up_a_stop() {
    let mut service = Service::with_node();
    let client = service.client();
    let holder = service.allocate(8);
    let mut request = AllocationRequest::new(1);
    request.wait = Some(true);
    let queued = client.allocate(&request, None).unwrap();
    assert_eq!(client.await_change(&queued, Duration::from_secs(1)).unwrap(), queued);
    let has_open_poll = |service: &Service| {
        service.call("GET", "/metrics", "").text.contains("tightknit_connections 2")
    };
    std::thread::scope(|scope| {
        let client = client.with_retry_time(Duration::ZERO);
        let queued = &queued;
        let first_client = client.clone();
        let poll = scope.spawn(move || first_client.await_change(queued, Duration::from_secs(60)));
        eventually(|| has_open_poll(&service));
        service.client().release(&holder.id).unwrap();
        let granted = poll.join().unwrap().unwrap();
        assert_eq!(granted.state, State::Granted);

        scope.spawn(move || drop(client.await_change(&granted, Duration::from_secs(60))));
        eventually(|| has_open_poll(&service));
        assert!(!service.stop(Signal::SIGTERM).stderr.contains("requests still open"));
    });
}

#[test]
fn events_resume_across_a_restart_as_pages_and_as_a_stream() {
    let mut service = Service::with_node();
    let first = service.allocate(1);
    let follower = Process::start(&mut service.caller("events --follow --after 1"), "");
    eventually(|| follower.output().contains("granted"));
    service.stop(Signal::SIGTERM);
    eventually(|| follower.log().contains("trying again"));
    service.start("");
    assert_eq!(kinds(&service, 0), ["node_registered", "granted"]);

    let agent: ureq::Agent =
        ureq::Agent::config_builder().proxy(None).timeout_global(Some(DEADLINE)).build().into();
    let request = agent
        .get(format!("http://{}/v1/events", service.address))
        .header("Accept", "text/event-stream");
    let stream = BufReader::new(
        request.header("Last-Event-ID", "1").call().unwrap().into_body().into_reader(),
    );
    service.client().release(&first.id).unwrap();
    let events = stream.lines().filter_map(|line| {
        serde_json::from_str::<Value>(line.unwrap().strip_prefix("data: ")?).ok()
    });
    assert_eq!(
        json!(Vec::from_iter(events.take(2).map(|event| json!([event["id"], event["kind"]])))),
        json!([[2, "granted"], [3, "released"]])
    );
    eventually(|| follower.output().contains("released"));
    assert_eq!(service.call("GET", "/v1/events?after=4", "").body["code"], "events_gone");
    assert_eq!(service.cli("events --after 1", "").succeeded().matches(&first.id).count(), 2);
}

#[test]
fn the_audit_trail_says_who_held_a_gpu_and_stays_within_its_size() {
    let mut service = Service::stopped();
    service.start("--journal-mib 1");
    service.call("PUT", "/v1/nodes/a", PAIRS);
    let client = service.client();
    let hold = |user: &str, gpus| {
        let mut request = AllocationRequest::new(gpus);
        request.user = Some(user.into());
        client.allocate(&request, None).unwrap().id
    };
    client.release(&hold("audio", 4)).unwrap();
    hold("bio", 2);
    let holders = |arguments: &str| {
        let audit = service.cli(&format!("history {arguments} --format json"), "").json();
        let items = audit["items"].as_array().unwrap();
        Value::from_iter(items.iter().map(|item| json!([item["user"], item["until_ms"].is_null()])))
    };
    assert_eq!(holders("--node a --gpu 3"), json!([["audio", false]]));
    assert_eq!(holders("--gpu 1 --user bio --since 1h"), json!([["bio", true]]));
    assert_eq!([holders("--until 2020-01-31T09:00"), holders("--node b")], [json!([]), json!([])]);

    // Enough large events to push the first ones out of the journal.
    let mut request = AllocationRequest::new(1);
    request.user = Some("x".repeat(253));
    request.wait = Some(true);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for _ in 0..250 {
                    client.release(&client.allocate(&request, None).unwrap().id).unwrap();
                }
            });
        }
    });
    let mut query = AuditQuery::default();
    query.user = Some("audio".into());
    let audit = client.audit(&query).unwrap();
    assert!(audit.items.is_empty() && audit.kept_since_ms.is_some());
    let early_events = client.events(Some(1), Duration::ZERO);
    assert!(matches!(early_events, Err(Error::Refused(problem)) if problem.status == 410));
}

#[test]
fn the_alerts_and_the_dashboard_use_only_metrics_that_are_served() {
    let service = Service::with_node();
    service.allocate(3);
    service.call("GET", "/v1/allocations/a-name-of-the-caller", "");
    let metrics = service.call("GET", "/metrics", "").text;
    for line in [
        r#"tightknit_gpus{state="allocated"} 3"#,
        r#"tightknit_events_total{kind="granted"} 1"#,
        r#"tightknit_queue_held_gpus{queue="default"} 3"#,
        "tightknit_leader 1",
    ] {
        assert!(metrics.contains(line), "{line} in\n{metrics}");
    }
    assert!(!metrics.contains("a-name-of-the-caller"));
    for file in [
        include_str!("../deploy/prometheus/alerts.yaml"),
        include_str!("../deploy/grafana/dashboard.json"),
    ] {
        let names = Vec::from_iter(
            file.split(|c: char| !c.is_alphanumeric() && c != '_')
                .filter(|word| word.starts_with("tightknit_")),
        );
        assert!(names.len() > 5);
        for name in names {
            assert!(
                [' ', '{'].iter().any(|next| metrics.contains(&format!("\n{name}{next}"))),
                "{name}"
            );
        }
    }
}

#[test]
fn a_restored_node_takes_no_job_until_it_is_confirmed() {
    let mut service = Service::with_node();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("backup").display().to_string();
    let data = service.data.path().display().to_string();
    let agent = service.agent("b", "");
    let kept = service.client().allocate(&AllocationRequest::new(2), Some("kept")).unwrap();
    service.cli(&format!("backup {file}"), "").succeeded();
    let later = service.allocate(4);
    let restore = format!("restore {file} --data-dir {data}");
    let last_event = service.client().events(None, Duration::ZERO).unwrap().next;
    service.cli(&restore, "").failed(2, "another service is using");
    drop(agent);
    service.stop(Signal::SIGTERM);

    service.cli(&restore, "").failed(2, "add --replace");
    let whole = fs::read_to_string(&file).unwrap();
    service
        .cli(&format!("restore - --replace --data-dir {data}"), &whole[..whole.len() / 2])
        .failed(2, "not a whole backup");
    fs::write(service.data.path().join("tightknit.redb"), "damaged").unwrap();
    assert!(
        service
            .cli(&format!("{restore} --replace"), "")
            .succeeded()
            .starts_with("Restored 2 nodes")
    );
    assert_eq!(fs::read_dir(&service.data).unwrap().count(), 2);
    service.start("");
    assert_eq!(service.client().allocate(&AllocationRequest::new(2), Some("kept")).unwrap(), kept);
    assert!(
        service.client().allocation(&later.id).is_err()
            && service.client().events(Some(last_event), Duration::ZERO).is_err()
    );
    service.cli("allocate --gpus 1", "").failed(1, "2 are unconfirmed since a restore");

    let _agent = service.agent("b", "");
    eventually(|| service.cli("allocate --gpus 1 --node b", "").code == Some(0));
    service.cli("allocate --gpus 1 --node a", "").failed(1, "1 is unconfirmed");
    service.cli("nodes confirm --all", "").succeeded();
    service.cli("allocate --gpus 1 --node a", "").succeeded();
}

#[test]
fn a_backup_from_a_newer_version_is_refused_and_the_store_is_kept() {
    let mut service = Service::with_node();
    let kept = service.allocate(2);
    service.stop(Signal::SIGTERM);

    let restore = format!("restore - --replace --data-dir {}", service.data.path().display());
    let backup = include_str!("stores/newer.backup");
    service.cli(&restore, backup).failed(2, "restore it with a newer Tightknit");
    service.start("");
    assert_eq!(service.client().allocation(&kept.id).unwrap().state, State::Granted);
}

/// Starts a service on a store of `tests/stores`, whose README says what each holds, and checks its
/// answers. Returns the service, and the expected answers by path.
fn open_stored(format: u32) -> (Service, serde_json::Map<String, Value>) {
    let stem = format!("{}/tests/stores/format-{format}", env!("CARGO_MANIFEST_DIR"));
    let mut service = Service::stopped();
    let mut unpack = std::process::Command::new("tar");
    unpack.args(["-xzf", &format!("{stem}.tar.gz"), "-C"]).arg(service.data.path());
    run(&mut unpack, "").succeeded();
    service.start("--advertise-url http://scheduler.example");

    let answers = std::fs::read_to_string(format!("{stem}.json")).unwrap();
    let answers: serde_json::Map<_, _> = serde_json::from_str(&answers).unwrap();
    for (path, expected) in &answers {
        assert_holds(&service.call("GET", path, "").body, expected, path);
    }
    (service, answers)
}

#[test]
fn a_store_of_format_3_opens_whole() {
    let (service, _) = open_stored(3);
    assert_has(&service.cli("jobs 8", "").succeeded(), &["GPUs 0.25 simulated"]);
    let tail = service.cli("logs 7_1", "");
    assert_has(&(tail.stdout + &tail.stderr), &["no such checkpoint"]);

    let request = r#"{"command": ["true"], "request": {"gpus": 4, "containers": 3}}"#;
    let repeated = service.call_with(&[("Idempotency-Key", "gang")], "POST", "/v1/jobs", request);
    assert_eq!(repeated.body["id"], "9");
}

#[test]
fn a_store_of_format_2_opens_whole() {
    let (service, answers) = open_stored(2);
    let id = answers["/v1/allocations"]["items"][0]["id"].as_str().unwrap();
    let seconds_left = service.client().allocation(id).unwrap().notice_seconds.unwrap();
    assert!((3000..=3591).contains(&seconds_left), "{seconds_left}");
}

#[test]
fn a_store_of_format_1_opens_whole() {
    let (service, expected) = open_stored(1);
    let repeated = service.call_with(
        &[("Idempotency-Key", "gang")],
        "POST",
        "/v1/allocations",
        r#"{"gpus": 4, "containers": 2, "queue": "red", "user": "ann"}"#,
    );
    assert_eq!(repeated.body["id"], expected["/v1/allocations"]["items"][0]["id"]);
}

/// Checks that `actual` has all that `expected` has. Later versions may add fields.
fn assert_holds(actual: &Value, expected: &Value, place: &str) {
    match (expected, actual) {
        (Value::Object(fields), _) => {
            for (name, value) in fields {
                assert_holds(&actual[name], value, &format!("{place} {name}"));
            }
        }
        (Value::Array(items), Value::Array(found)) if items.len() == found.len() => {
            for (item, found) in items.iter().zip(found) {
                assert_holds(found, item, place);
            }
        }
        _ => assert_eq!(actual, expected, "{place}"),
    }
}
