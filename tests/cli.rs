//! The commands that need no running service, as a user runs them.

mod support;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Stdio;

use serde_json::json;
use support::fakes::{Fakes, NVML};
use support::*;

fn file_with(text: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

#[test]
fn topo_reads_back_each_of_its_dumps() {
    let original = run(&mut tightknit("topo - --format json"), PAIRS).json();
    assert_eq!(original["gpus"][4], json!({"index": 4, "cpu_affinity": "16-31", "numa": "1"}));
    assert_eq!(original["links"][0][1], "NV4");
    assert_eq!(original["weights"][0][1], 12_500);
    for format in ["table", "json", "yaml"] {
        let dump = run(&mut tightknit(&format!("topo - --format {format}")), PAIRS).succeeded();
        assert_eq!(run(&mut tightknit("topo - --format json"), &dump).json(), original, "{dump}");
    }
}

#[test]
fn a_dump_keeps_its_weights_unless_others_are_asked_for() {
    let dump = run(&mut tightknit("topo - --weights hadoop --format yaml"), PAIRS).succeeded();
    let kept = run(&mut tightknit("place - --gpus 2 --format json"), &dump).json();
    assert_eq!(kept["cost"], 60);
    let replaced = run(&mut tightknit("place - --gpus 2 --weights default --format json"), &dump);
    assert_eq!(replaced.json()["cost"], 12_500);
}

#[test]
fn place_takes_every_option() {
    for (options, gpus, cost) in [
        ("--gpus 2", json!([0, 1]), 60),
        ("--gpus 2 --free 1,2,5-7", json!([6, 7]), 60),
        ("--gpus 2 --include 5", json!([4, 5]), 60),
        ("--gpus 2 --policy SPREAD", json!([0, 4]), 300),
        ("--gpus 2 --policy spread --require socket", json!([0, 2]), 200),
        ("--gpus 2 --policy spread --require nvlink", json!([0, 1]), 60),
    ] {
        let mut command = tightknit(&format!("place - --weights hadoop --format json {options}"));
        let answer = run(&mut command, PAIRS).json();
        assert_eq!(answer["gpus"], gpus, "{options}");
        assert_eq!(answer["cost"], cost, "{options}");
        assert_eq!(answer["optimal"], true, "{options}");
    }
}

#[test]
fn place_says_why() {
    let table =
        run(&mut tightknit("place - --gpus 2 --free 1-4 --weights hadoop"), PAIRS).succeeded();
    let expected = "\
GPUs       2,3
Cost       60, proven optimal; 1.0 × ideal
Links      NV4   2-3
           narrowest cut: 4 NVLinks
Runner-up  1,2 costs 200
First fit  1,2 costs 200, 3.33 times as much
";
    assert_eq!(table, expected);
}

#[test]
fn place_compares_its_set_with_the_best_of_the_empty_node() {
    for (options, ideal_cost, words) in [
        ("--gpus 1", 0, "1.0 × ideal"),
        ("--gpus 2 --free 1,2", 60, "3.3 × ideal"),
        ("--gpus 2 --include 0,4", 60, "5.0 × ideal"),
        ("--gpus 2 --policy spread", 300, "1.0 × ideal"),
        ("--gpus 2 --policy spread --require socket", 200, "1.0 × ideal"),
        ("--gpus 2 --policy spread --free 0-3", 300, "less spread than ideal"),
    ] {
        let mut command = tightknit(&format!("place - --weights hadoop --format json {options}"));
        let answer = run(&mut command, PAIRS).json();
        assert_eq!(answer["ideal_cost"], ideal_cost, "{options}");
        assert_eq!(answer["versus_ideal"], words, "{options}");
    }
}

#[test]
fn place_says_when_its_choice_rests_on_p2p_and_follows_a_test_of_it() {
    let switches = PAIRS.replace("NV4", "PIX");
    let place = |options: &str| run(&mut tightknit(&format!("place - {options}")), &switches);
    let assumed = place("--gpus 2");
    assert!(assumed.stderr.contains("without it the choice would be 0,2"), "{assumed:?}");
    assert!(assumed.stderr.contains("`nvidia-smi topo -p2p r`"));
    assert!(assumed.succeeded().starts_with("GPUs       0,1\n"));
    for options in ["--gpus 1", "--gpus 8", "--gpus 2 --free 0,2,4", "--gpus 2 --weights hadoop"] {
        assert_eq!(place(options).stderr, "", "{options}");
    }

    for (status, gpus) in [("OK", "0,1"), ("GNS", "0,2")] {
        let statuses = PAIRS.replace("NV4", status).replace("NODE", status).replace("SYS", status);
        let test = file_with(&statuses);
        let tested = place(&format!("--gpus 2 --p2p {}", test.path().display()));
        assert_eq!(tested.stderr, "");
        assert!(tested.succeeded().starts_with(&format!("GPUs       {gpus}\n")));
    }
}

#[test]
fn a_table_is_coloured_only_on_a_terminal_that_wants_it() {
    let is_coloured = |variables: &[(&str, &str)]| {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut command = tightknit("topo -");
        let mut child = command
            .envs(variables.iter().copied())
            .stdin(Stdio::piped())
            .stdout(terminal.slave)
            .spawn()
            .unwrap();
        // The command holds the terminal open, so the read below would never end.
        drop(command);
        child.stdin.take().unwrap().write_all(PAIRS.as_bytes()).unwrap();
        let mut shown = Vec::new();
        // A terminal's end of input is an error.
        let _ = std::fs::File::from(terminal.master).read_to_end(&mut shown);
        assert!(child.wait().unwrap().success());
        assert_eq!(tightknit_topology::parse(&shown), tightknit_topology::parse(PAIRS.as_bytes()));
        shown.contains(&0x1B)
    };
    assert!(is_coloured(&[]));
    assert!(!is_coloured(&[("NO_COLOR", "1")]));
    assert!(!run(&mut tightknit("topo -"), PAIRS).succeeded().contains('\x1b'));
}

#[test]
fn place_lights_its_set_in_a_picture() {
    let svg = run(&mut tightknit("place - --gpus 2 --format svg"), PAIRS).succeeded();
    assert_eq!(svg.matches(">chosen<").count(), 2);
    let dot = run(&mut tightknit("place - --gpus 2 --format dot"), PAIRS).succeeded();
    assert!(dot.contains("GPU0 -- GPU1 [label=NV4, color=\"#d97706\""));
}

#[test]
fn a_flag_picks_one_host_of_nccls_xml() {
    let dump = r#"<system>
        <cpu host_hash="0xa"><pci busid="0:1:0.0" class="0x030200"/></cpu>
        <cpu host_hash="0xb"><pci busid="0:2:0.0" class="0x030200"/></cpu></system>"#;
    run(&mut tightknit("topo -"), dump).failed(2, "2 hosts (0xa, 0xb)");
    let node = run(&mut tightknit("topo - --host 0xb --format json"), dump).json();
    assert_eq!(node["gpus"][0]["pci_address"], "0000:02:00.0");
}

#[test]
fn doctor_fails_only_for_a_fault_and_takes_other_files() {
    let report = run(&mut tightknit("doctor -"), PAIRS).succeeded();
    assert!(report.starts_with("8 GPUs, sound.\nBest set of 2: 0,1 (1 NV4)"));
    let narrower = PAIRS.replace("NV4", "NV2");
    run(&mut tightknit("doctor -"), &narrower).succeeded();
    let report = run(tightknit("doctor - --against").arg(file_with(PAIRS).path()), &narrower)
        .failed(1, "1 fault")
        .stdout;
    assert!(report.contains("GPU0 and GPU1 have NV2 in place of NV4"), "{report}");

    let no_p2p = file_with("GPU0 GPU1\nGPU0 X NS\nGPU1 NS X\n");
    run(tightknit("doctor - --p2p").arg(no_p2p.path()), "GPU0 GPU1\nGPU0 X NV1\nGPU1 NV1 X\n")
        .failed(1, "1 fault");
    run(tightknit("doctor - --p2p").arg(no_p2p.path()), PAIRS)
        .failed(2, "covers 2 GPUs but the node has 8");
}

#[test]
fn no_fit_is_exit_code_1() {
    run(&mut tightknit("place - --gpus 9"), PAIRS).failed(1, "9 wanted, 8 free");
    run(&mut tightknit("place - --gpus 3 --require nvlink"), PAIRS)
        .failed(1, "connected over NVLink");
}

#[test]
fn bad_input_is_exit_code_2_with_the_cause_and_no_result() {
    let weights = file_with("NV4: -5\n");
    let negative = format!("topo - --weights {}", weights.path().display());
    for (arguments, input, cause) in [
        ("topo -", &PAIRS[..PAIRS.len() / 2], "cut off"),
        ("demo -", &PAIRS[..PAIRS.len() / 2], "cut off"),
        (
            "topo -",
            &PAIRS.replacen("NODE", "NVME", 1),
            "line 2, column 14: unknown link label `NVME`",
        ),
        ("topo -", "", "no GPU matrix found"),
        ("topo -", r#"{"gpus": [], "links": []}"#, "the node has 0 GPUs"),
        ("topo -", r#"{"links": [["X"]], "wieghts": [[0]]}"#, "unknown field `wieghts`"),
        ("topo /dev/zero", "", "over the limit of 8 MiB"),
        ("topo no-such-file", "", "cannot read no-such-file"),
        ("topo - --weights hadop", PAIRS, "--weights takes `default`, `hadoop`"),
        (&negative, PAIRS, "NV4: the weight `-5` is negative"),
        ("place - --gpus 0", PAIRS, "0 GPUs"),
        ("demo - --gpus 0", PAIRS, "0 GPUs"),
        ("place - --gpus -1", PAIRS, "invalid value '-1' for '--gpus"),
        ("place - --gpus 1 --free 0,8", PAIRS, "GPU 8 does not exist"),
        ("place - --gpus 1 --include 999", PAIRS, "`999` is not a GPU index"),
        ("place - --gpus 1", "SwitchName=a Nodes=n[1-4]", "describes the domains above nodes"),
        ("health --ignore 13 --hardware 13", "", "Xid 13 is given two classes"),
        ("rank", "", "TIGHTKNIT_URL is not set"),
    ] {
        let outcome = run(&mut tightknit(arguments), input).failed(2, cause);
        assert_eq!(outcome.stdout, "", "{arguments}");
    }
}

#[test]
fn the_demo_needs_nothing_and_leaves_nothing() {
    let no_gpus = Fakes::build(&[NVML]);
    let home = tempfile::tempdir().unwrap();
    let mut demo = no_gpus.tightknit("demo", "none");
    // A proxy that nothing listens on must not matter.
    demo.current_dir(&home)
        .envs([("HOME", home.path()), ("TMPDIR", home.path())])
        .env("http_proxy", "http://127.0.0.1:1");
    let shown = run(&mut demo, "").succeeded();
    for expected in [
        "a simulated 8-GPU NVLink mesh",
        "Tightknit: GPUs 4,5,6,7",
        "First fit: GPUs 1,2,3,4",
        "over shared memory",
    ] {
        assert!(shown.contains(expected), "{shown}");
    }
    assert_eq!(shown.matches("first sum 10, all verified").count(), 4, "{shown}");
    assert_eq!(std::fs::read_dir(&home).unwrap().count(), 0);
}

#[test]
fn the_demo_runs_on_a_users_machine_of_any_size() {
    for (arguments, input, ranks) in
        [("demo -", "GPU0\nGPU0 X\n", 1), ("demo -", PAIRS, 4), ("demo - --gpus 8", PAIRS, 8)]
    {
        let shown = run(&mut tightknit(arguments), input).succeeded();
        assert_eq!(shown.matches("on simulated GPU").count(), ranks, "{shown}");
    }
}

/// Answers one call with each status, on loopback, and returns the URL. A 200 has an empty page of
/// events.
fn serve_statuses(statuses: &'static [u16]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for &status in statuses {
            let (mut stream, _) = listener.accept().unwrap();
            for line in BufReader::new(&stream).lines() {
                if line.unwrap().is_empty() {
                    break;
                }
            }
            let body = if status == 200 { r#"{"items": [], "next": 0}"# } else { "" };
            let headers = format!("Connection: close\r\nContent-Length: {}", body.len());
            write!(stream, "HTTP/1.1 {status} Status\r\n{headers}\r\n\r\n{body}").unwrap();
        }
    });
    url
}

#[test]
fn following_events_ends_on_a_failure_that_cannot_pass() {
    let url = serve_statuses(&[200, 501]);
    let outcome = run(&mut tightknit(&format!("events --follow --service {url}")), "");
    let log = outcome.failed(1, "gave no reason").stderr;
    assert!(!log.contains("trying again"), "{log}");
}
