//! `tightknit yarn follow` when its NodeManager misbehaves. `tests/yarn/run` has a real one.

mod support;

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::sys::signal::Signal;
use serde_json::json;
use support::*;
use tightknit_client::{AllocationRequest, Owner};

type Reply = Arc<Mutex<Option<(u16, String)>>>;

/// Starts a fake NodeManager, and returns its URL. It answers with the status and body that `reply`
/// has at the time. While `reply` has none, it keeps its callers waiting.
fn node_manager(reply: Reply) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let mut waiting = Vec::new();
        for mut caller in listener.incoming().flatten() {
            skip_request(&caller);
            match reply.lock().unwrap().clone() {
                Some((status, body)) => {
                    let _ = write!(caller, "HTTP/1.0 {status} -\r\n\r\n{body}");
                }
                None => waiting.push(caller),
            }
        }
    });
    url
}

/// Reads up to the empty line after the headers.
fn skip_request(caller: &TcpStream) {
    for line in BufReader::new(caller).lines().map_while(Result::ok) {
        if line.is_empty() {
            return;
        }
    }
}

fn assigned(container: &str, ids: &[usize]) -> Option<(u16, String)> {
    let device = |id: &usize| json!({"id": id, "busID": format!("00000000:{id:02X}:00.0")});
    let assignments = ids.iter().map(|id| json!({"containerId": container, "device": device(id)}));
    let body =
        json!({"totalDevices": [device(&0)], "assignedDevices": Vec::from_iter(assignments)});
    Some((200, body.to_string()))
}

#[test]
fn containers_stay_in_the_ledger_until_the_node_manager_says_otherwise() {
    let mut service = Service::stopped();
    service.start("");
    let reply = Reply::new(assigned("container_1", &[2, 3]).into());
    let url = node_manager(Arc::clone(&reply));
    let arguments = format!("yarn follow --node a --topology - --node-manager {url}");
    let follower = Process::start(&mut service.caller(&arguments), PAIRS);
    let client = service.client();
    let tenants = || {
        let tenants = client.node("a").map(|node| node.tenants).unwrap_or_default();
        Vec::from_iter(tenants.into_iter().map(|tenant| (tenant.name, tenant.gpus)))
    };
    eventually(|| tenants() == [("container_1".into(), vec![2, 3])]);
    assert_eq!(client.node("a").unwrap().owner, Owner::NodeManager);
    assert!(client.allocate(&AllocationRequest::new(1), None).is_err());

    for (bad, cause) in [
        (Some((401, String::new())), "Kerberos is not supported"),
        (Some((200, "{}".into())), "it has no nvidia.com/gpu"),
        (Some((200, " ".repeat(2 << 20))), "limit"),
        (None, "timeout"),
    ] {
        *reply.lock().unwrap() = bad;
        eventually(|| follower.log().contains(cause));
        assert_eq!(tenants(), [("container_1".into(), vec![2, 3])]);
    }

    *reply.lock().unwrap() = assigned("container_2", &[7]);
    eventually(|| tenants() == [("container_2".into(), vec![7])]);
    follower.signal(Signal::SIGTERM);
    follower.finish().succeeded();
}
