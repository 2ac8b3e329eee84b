//! The client against a scripted server on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tightknit_client::{Access, Client, Report};

const DEADLINE: Duration = Duration::from_secs(60);

/// Answers one request with each of the replies, in order.
struct ScriptedServer {
    client: Client,
    requests: Receiver<Request>,
}

struct Request {
    head: String,
    body: Value,
}

impl ScriptedServer {
    fn start(replies: Vec<(u16, Value)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sender, requests) = mpsc::channel();
        thread::spawn(move || {
            for (status, body) in replies {
                let (mut stream, _) = listener.accept().unwrap();
                sender.send(read_request(&stream)).unwrap();
                let body = body.to_string();
                let headers = format!("Connection: close\r\nContent-Length: {}", body.len());
                write!(stream, "HTTP/1.1 {status} Scripted\r\n{headers}\r\n\r\n{body}").unwrap();
            }
        });
        Self { client: Client::with_access(&url, Access::default()).unwrap(), requests }
    }

    fn next_request(&self) -> Request {
        self.requests.recv_timeout(DEADLINE).unwrap()
    }
}

fn read_request(stream: &TcpStream) -> Request {
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    let mut reader = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert!(reader.read_line(&mut head).unwrap() > 0, "the request broke off: {head}");
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).unwrap();
    Request { head, body: serde_json::from_slice(&body).unwrap_or_default() }
}

#[test]
fn a_release_is_repeated_while_the_service_is_busy() {
    let busy = json!({"code": "busy", "detail": "try again"});
    let server =
        ScriptedServer::start(vec![(429, busy), (500, json!("a proxy")), (200, json!({}))]);
    server.client.release("a1").unwrap();
    for _ in 0..3 {
        assert!(server.next_request().head.starts_with("DELETE /v1/allocations/a1 "));
    }
}

#[test]
fn work_from_a_newer_service_is_read() {
    let launch = json!({"command": ["true"], "image": "busybox"});
    let container = json!({"node": "a", "gpus": [0], "env": {}, "cpus": 2});
    let task = json!({
        "allocation": "a1", "instance": "i", "stop": true, "first_address": "a", "attempt": 1,
        "launch": launch, "containers": [container],
    });
    let work = json!({"revision": "r", "endings": 3, "tasks": [task], "measure": true});
    let server = ScriptedServer::start(vec![(200, work)]);

    let work = server.client.work("a", None, Duration::ZERO).unwrap();
    assert!(work.tasks[0].stop);
    assert_eq!(work.tasks[0].launch.command, ["true"]);
}

#[cfg(feature = "topology")]
#[test]
fn a_topology_from_a_newer_service_is_read() {
    let gpus = json!([{"model": "H100", "mig": ["1g.10gb"]}, {}]);
    let topology = json!({"cpus": 64, "gpus": gpus, "links": [["X", "NV2"], ["NV2", "X"]]});
    let server = ScriptedServer::start(vec![(200, topology)]);

    let topology = server.client.topology("a").unwrap();
    assert_eq!(topology.gpu_count(), 2);
    assert_eq!(topology.gpu(0).unwrap().model.as_deref(), Some("H100"));
}

/// Release 0.1.0 of the service refuses a report with any other field.
#[test]
fn a_plain_report_has_only_the_fields_of_the_first_release() {
    let server = ScriptedServer::start(vec![(200, json!({}))]);
    server.client.report("a", &Report::default()).unwrap();
    let expected = json!({
        "instance": "", "launch_address": null, "faults": [], "busy": [], "endings": 0,
        "owner": "service", "tenants": {},
    });
    assert_eq!(server.next_request().body, expected);
}

#[test]
fn an_agent_states_its_capabilities_when_it_reports_and_asks_for_work() {
    let work = json!({"revision": "r", "endings": 0, "tasks": []});
    let server = ScriptedServer::start(vec![(200, json!({})), (200, work)]);
    server.client.report("a", &Report::default()).unwrap();
    server.client.work("a", None, Duration::ZERO).unwrap();
    for _ in 0..2 {
        let head = server.next_request().head;
        let stated = head.lines().find_map(|line| line.strip_prefix("tightknit-capabilities: "));
        assert!(stated.is_some_and(|list| list.contains("launch.env")), "{head}");
    }
}
