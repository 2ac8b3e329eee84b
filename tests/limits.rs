//! Input past a limit is refused before it is built: the real binary, within 1 GiB of address space.

mod support;

use std::fs::{self, File};
use std::io::Read;
use std::net::TcpStream;
use std::process::Command;
use std::thread;

use support::*;
use tempfile::TempDir;

const MIB: usize = 1 << 20;
/// Just under the limit of a topology, queues or domains, so that only their lists are too long.
const FILE_BYTES: usize = 8 * MIB - 1024;
const CALLERS: usize = 4;
/// The most resident memory of a service to which all callers send such a file at once.
const MAX_PEAK_MIB: usize = 300;
const NODE: &str = "PUT /v1/nodes/big";
const NODE_BY_AGENT: &str = "PUT /v1/nodes/big?await_report=true";
const DOMAINS: &str = "PUT /v1/domains";
const QUEUES: &str = "PUT /v1/queues";

/// The same command under `ulimit -v`, with the threads and arenas of a machine of 64 cores.
fn capped(command: &Command) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", r#"ulimit -v 1048576 && exec "$@""#, "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.env_clear().env("TOKIO_WORKER_THREADS", "64").env("MALLOC_ARENA_MAX", "512");
    shell
}

fn capped_service() -> Service {
    let mut service = Service::stopped();
    service.start_as(capped(&service.command("")));
    service
}

/// `head`, then `entry` as often as fits in `bytes`, then `tail`.
fn filled_to(bytes: usize, head: &str, entry: &str, tail: &str) -> String {
    let count = (bytes - head.len() - tail.len()) / entry.len();
    [head, &entry.repeat(count), tail].concat()
}

fn file(head: &str, entry: &str, tail: &str) -> String {
    filled_to(FILE_BYTES, head, entry, tail)
}

/// A JSON object with `count` different keys.
fn object(count: usize, value: &str) -> String {
    let entries: Vec<String> = (0..count).map(|key| format!(r#""{key:x}":{value}"#)).collect();
    format!("{{{}}}", entries.join(","))
}

/// Sends each body from all callers at once. Each must be refused with its text, and the service
/// must stay small and go on working.
fn assert_refused(cases: &[(&str, String, &str)]) {
    let service = capped_service();
    for (route, body, expected) in cases {
        let (method, path) = route.split_once(' ').unwrap();
        let send = || {
            let mut reply = service.call(method, path, body);
            // On a busy machine, an unoptimised parse can outlast another's wait for its turn.
            for _ in 0..CALLERS {
                if reply.status == 429 {
                    reply = service.call(method, path, body);
                }
            }
            let detail = reply.body["detail"].as_str().unwrap_or_default();
            assert!(reply.status == 422 && detail.contains(expected), "{expected}: {}", reply.text);
        };
        thread::scope(|scope| {
            for _ in 0..CALLERS {
                scope.spawn(send);
            }
        });
        let peak_mib = service.peak_memory_mib();
        assert!(peak_mib < MAX_PEAK_MIB, "{peak_mib} MiB after `{expected}`");
    }
    assert_eq!(service.call("PUT", "/v1/nodes/a", PAIRS).status, 201);
    assert_eq!(service.allocate(2).containers[0].gpus.len(), 2);
}

/// Reads the start of an answer, such as `HTTP/1.1 200`.
fn read_status(socket: &mut TcpStream) -> [u8; 12] {
    let mut status_line = [0; 12];
    socket.read_exact(&mut status_line).unwrap();
    status_line
}

#[test]
fn a_nodes_document_is_refused_at_the_entry_past_its_limit() {
    let gpus = file(r#"{"links":[["X"]],"gpus":["#, "{},", "{}]}");
    let too_many_gpus = "gpus: there are over 128 GPUs, which is the limit; describe one node";
    assert_refused(&[
        (NODE, gpus.clone(), too_many_gpus),
        (NODE_BY_AGENT, gpus, too_many_gpus),
        (NODE, file("links: [[X]]\ngpus:\n", "- {}\n", ""), too_many_gpus),
        (NODE, file("links: [[X]]\ngpus:\n- model: .inf\n", "- {}\n", ""), too_many_gpus),
        (NODE, file(r#"{"links":[["#, r#""X","#, r#""X"]]}"#), "links[]: there are over 16384"),
        (NODE, file("{links: [", "[X],", "]}"), "links: there are over 128 rows"),
        (NODE_BY_AGENT, file(r#"{"links":[],"new":["#, r#"{"a":0},"#, "0]}"), "200000 values"),
    ]);
}

#[test]
fn a_tools_output_is_refused_at_the_line_past_its_limit() {
    let xml_nic = r#"<pci class="0x02"/>"#;
    let speeds = "Unidirectional P2P=Enabled Bandwidth\nD\\D ";
    assert_refused(&[
        (NODE, file("GPU0\nGPU0 X", " 1", "\n"), "at most 32 KiB"),
        (NODE, file("GPU0 GPU1\nGPU0 X", " OK", "\nGPU1 OK X\n"), "at most 16384 words"),
        (NODE, file(speeds, "0 ", "\n"), "at most 16384 words"),
        (NODE, file("", "GPU0 X 0-15\n", ""), "over 1024 matrices"),
        (NODE, file("", "a\n", ""), "over 1000000 lines"),
        (NODE, file("<system><cpu>", xml_nic, "</cpu></system>"), "256 NICs"),
    ]);
}

#[test]
fn domains_are_refused_before_they_are_built() {
    let rack = r#"{"domains":[{"name":"r","level":"rack","nodes":["#;
    let entry = r#"{"name":"r","level":"rack"},"#;
    assert_refused(&[
        (DOMAINS, file(r#"{"domains":["#, entry, "0]}"), "over 100000 domains"),
        (DOMAINS, file(rack, r#""a","#, "0]}]}"), "domains[].nodes: there are over 500000 names"),
        (DOMAINS, file("", "BlockName=b\n", ""), "line 100001: there are over 100000 domains"),
        (DOMAINS, file("SwitchName=s Nodes=n[", "1,", "1]"), "over 500000 names"),
        (DOMAINS, file("SwitchName=s Nodes=n", "[1]", ""), "use 1 to 253 letters"),
        (DOMAINS, "SwitchName=s Nodes=n[1-4000000000]".into(), "over 500000 names"),
    ]);
}

#[test]
fn queues_count_against_one_limit_however_they_nest() {
    let children = r#"{"name":"a"},"#.repeat(900);
    let parent = format!(r#"{{"name":"a","queues":[{children}{{"name":"a"}}]}},"#);
    let aliases = format!("queues:\n- &a {{name: a, queues: [{children}]}}\n- *a\n- *a\n");
    assert_refused(&[
        (QUEUES, file(r#"{"queues":["#, &parent, "0]}"), "over 1000 queues"),
        (QUEUES, file("queues:\n", "- name: a\n", ""), "over 1000 queues"),
        (QUEUES, aliases, "over 1000 queues"),
    ]);
}

#[test]
fn the_lists_of_a_request_are_refused_before_they_are_built() {
    let output = "POST /v1/allocations/a/output";
    let pods = filled_to(MIB, r#"{"pods":["#, r#"["a","b"],"#, "0]}");
    let labels = |count| format!(r#"{{"gpus":1,"require":{{"labels":{}}}}}"#, object(count, "0"));
    let topology = filled_to(MIB, r#"{"gpus":1,"topology":"gpus: ["#, "{},", r#"]"}"#);
    assert_refused(&[
        (output, format!(r#"{{"taken":{}}}"#, object(500_000, "0")), "over 16384 nodes"),
        ("POST /v1/gangs", pods, "pods: there are over 16384 pods"),
        ("POST /v1/gangs", format!(r#"{{"request":{}}}"#, labels(100_000)), "over 64 labels"),
        ("POST /v1/allocations", labels(6_000), "require.labels: there are over 64 labels"),
        ("PUT /v1/nodes/a/report", format!(r#"{{"tenants":{}}}"#, object(6_000, "[]")), "over 128"),
        ("POST /v1/playground", topology, "over 128 GPUs"),
    ]);
}

#[test]
fn a_body_in_chunks_of_one_byte_takes_no_more_memory_than_its_bytes() {
    let service = capped_service();
    let head = format!(
        "PUT /v1/allocations/a/launch HTTP/1.1\r\nHost: {}\r\nTransfer-Encoding: chunked\r\n\r\n",
        service.address
    );
    // The first request costs several MiB whatever its body, so the baseline is taken after it.
    let mut first = service.send_raw(&format!("{head}1\r\n \r\n0\r\n\r\n"));
    assert_eq!(&read_status(&mut first), b"HTTP/1.1 400");
    let idle_mib = service.peak_memory_mib();

    let one_byte_too_many = "1\r\n \r\n".repeat((256 << 10) + 1);
    let mut socket = service.send_raw(&(head + &one_byte_too_many));
    assert_eq!(&read_status(&mut socket), b"HTTP/1.1 413");
    let growth_mib = service.peak_memory_mib() - idle_mib;
    assert!(growth_mib < 4, "{growth_mib} MiB");
}

#[test]
fn the_address_space_of_large_bodies_is_given_back() {
    const BODIES: usize = 30;
    let service = capped_service();
    let head = format!(
        "{NODE} HTTP/1.1\r\nHost: {}\r\nContent-Length: {FILE_BYTES}\r\n\
         Expect: 100-continue\r\n\r\n",
        service.address
    );
    let mut sockets = Vec::new();
    for _ in 0..BODIES {
        let mut socket = service.send_raw(&head);
        // The service asks for a body once it has made room for it.
        assert_eq!(&read_status(&mut socket), b"HTTP/1.1 100");
        sockets.push(socket);
    }
    let with_bodies_mib = service.address_space_mib();

    drop(sockets);
    // Not all of the space need come back, since small blocks may open an arena of 128 MiB.
    let least_returned_mib = BODIES * FILE_BYTES / MIB / 4;
    eventually(|| service.address_space_mib() < with_bodies_mib - least_returned_mib);
}

#[test]
fn the_largest_node_and_the_most_queues_are_still_taken() {
    let matrix = |rows: usize, diagonal: &str, cell: &str| {
        let row = |a| (0..128).map(|b| if a == b { diagonal } else { cell }).collect::<Vec<_>>();
        let rows: Vec<String> = (0..rows).map(|a| format!("[{}]", row(a).join(","))).collect();
        format!("[{}]", rows.join(","))
    };
    let nics: Vec<String> = (0..256).map(|index| format!(r#"{{"name":"NIC{index}"}}"#)).collect();
    let node = format!(
        r#"{{"gpus":[{}],"nics":[{}],"links":{},"nic_links":{},"p2p":{},
            "megabytes_per_second":{},"weights":{}}}"#,
        vec!["{}"; 128].join(","),
        nics.join(","),
        matrix(128, r#""X""#, r#""NV2""#),
        matrix(256, r#""PIX""#, r#""PIX""#),
        matrix(128, r#""X""#, r#""OK""#),
        matrix(128, "0", "40000"),
        matrix(128, "0", "25000"),
    );
    let queues: String = (0..1000).map(|index| format!("- name: q{index}\n")).collect();

    let service = capped_service();
    let reply = service.call("PUT", "/v1/nodes/big?await_report=true", &node);
    assert_eq!(reply.status, 201, "{}", reply.text);
    let reply = service.call("PUT", "/v1/queues", &format!("queues:\n{queues}"));
    assert_eq!(reply.status, 200, "{}", reply.text);
}

#[test]
fn a_commands_files_are_refused_within_the_cap() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("input");
    let path = path.to_str().unwrap();
    let refuses = |arguments: &str, expected: &str| {
        let arguments = arguments.replace("FILE", path);
        run(&mut capped(&tightknit(&arguments)), "").failed(2, expected);
    };

    let cases = [
        ("topo FILE", file(r#"{"links":[["X"]],"gpus":["#, "{},", "{}]}"), "over 128 GPUs"),
        ("serve --config FILE", file(r#"{"a":["#, r#"{"a":0},"#, "0]}"), "10000 values"),
        ("serve --weights FILE --data-dir FILE.d", object(500_000, "1"), "10000 values"),
        ("simulate --jobs FILE", filled_to(32 * MIB, "gpus", ",", "\n1\n"), "limit of 1 MiB"),
        ("simulate --jobs FILE", filled_to(10 * MIB, "gpus\n", "1\n", ""), "over 5000000 jobs"),
    ];
    for (arguments, content, expected) in cases {
        fs::write(path, content).unwrap();
        refuses(arguments, expected);
    }

    // A file with a hole takes no room on the disk.
    File::create(path).unwrap().set_len(5 << 30).unwrap();
    refuses("simulate --nodes FILE", "over the limit of 512 MiB");
    refuses("restore FILE --data-dir FILE.d", "over the limit of 4096 MiB");
}
