//! The agent beside a real service: health, busy GPUs, and the ranks of `run --remote`.

mod support;

use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;
use support::fakes::{Fakes, NVML};
use support::*;
use tightknit_client::{AllocationRequest, Node, State};

fn running_service() -> Service {
    let mut service = Service::stopped();
    service.start("");
    service
}

fn run_remote(service: &Service, arguments: &str, script: &str) -> Process {
    Process::start(
        service.caller(&format!("run --remote {arguments} -- /bin/sh -c")).arg(script),
        "",
    )
}

fn is_all_free(service: &Service) -> bool {
    service.client().nodes(None).unwrap().items.iter().all(|node| node.free.len() == 8)
}

#[test]
fn a_faulty_gpu_leaves_the_pool_its_allocation_is_told_and_it_returns() {
    let mut service = running_service();
    let state = service.data.path().join("state.yaml");
    let _agent = service.agent("a", &format!("--simulated-state {}", state.display()));
    let client = service.client();
    let grant = service.allocate(2);
    fs::write(&state, "{faulty: [1, 2], busy: [0, 7]}").unwrap();
    let told = client.await_change(&grant, Duration::from_secs(60)).unwrap();
    assert_eq!(
        (told.state, told.faults),
        (State::Granted, vec!["GPU 1 of node a is faulty: a simulated fault".into()])
    );
    assert_eq!(client.node("a").unwrap().free, [3, 4, 5, 6]);
    assert!(
        service
            .cli("nodes", "")
            .succeeded()
            .contains("GPU 2 is faulty: a simulated fault; busy outside any allocation: 7")
    );

    client.release(&grant.id).unwrap();
    service.stop(Signal::SIGKILL);
    service.start("");
    assert!(client.node("a").unwrap().held_back.contains(&0));
    fs::remove_file(&state).unwrap();
    eventually(|| is_all_free(&service));
}

#[test]
fn through_nvml_a_busy_a_lost_and_a_faulty_gpu_each_leave_the_pool() {
    let service = running_service();
    let fakes = Fakes::build(&[NVML]);
    let arguments =
        format!("agent --node a --probe-seconds 1 --service http://{}", service.address);
    let _agent = Process::start(&mut fakes.tightknit(&arguments, "fabric"), "");
    let client = service.client();
    let becomes_free = |gpus: &[usize]| {
        let is_reporting = |node: &Node| node.agent.as_deref() == Some("reporting");
        eventually(|| client.node("a").is_ok_and(|node| is_reporting(&node) && node.free == gpus));
    };
    becomes_free(&[0, 1, 2, 3]);
    let grant = service.allocate(1);
    assert_eq!(grant.containers[0].env["CUDA_VISIBLE_DEVICES"], "GPU-fake-0");

    for fault in ["busy-0", "busy-1", "lost-2"] {
        fs::write(fakes.path(fault), "").unwrap();
    }
    fs::write(fakes.path("xid-3"), "79").unwrap();
    eventually(|| service.cli("nodes", "").succeeded().contains("GPU 3 is faulty: Xid 79"));
    becomes_free(&[]);
    client.release(&grant.id).unwrap();
    let node = client.node("a").unwrap();
    assert_eq!((node.held_back, node.busy.contains(&1)), (vec![0], true));

    for fault in ["busy-0", "busy-1", "lost-2"] {
        fs::remove_file(fakes.path(fault)).unwrap();
    }
    becomes_free(&[0, 1, 2]);
}

#[test]
fn an_expired_allocation_is_released_only_when_its_gpus_are_idle() {
    let service = running_service();
    let state = service.data.path().join("state.yaml");
    let _agent = service.agent("a", &format!("--simulated-state {}", state.display()));
    let client = service.client();
    let mut request = AllocationRequest::new(2);
    request.ttl_seconds = Some(1);
    let id = client.allocate(&request, None).unwrap().id;
    fs::write(&state, "busy: [1]").unwrap();
    eventually(|| client.node("a").unwrap().held_back == [1]);
    assert_eq!(client.allocation(&id).unwrap().state, State::Expired);
    fs::write(&state, "").unwrap();
    eventually(|| is_all_free(&service));
    assert_eq!(
        client.allocation(&id).unwrap().reason.unwrap(),
        "it was expired before its release: its lease was not renewed in time"
    );
}

#[test]
fn a_node_whose_allocated_gpu_was_swapped_comes_back_once_the_lease_ends() {
    let service = running_service();
    service.call(
        "PUT",
        "/v1/nodes/a",
        "simulated: true\ngpus: [{uuid: GPU-a}, {uuid: GPU-b}]\nlinks: [[X, NV2], [NV2, X]]\n",
    );
    let mut request = AllocationRequest::new(1);
    request.ttl_seconds = Some(1);
    service.client().allocate(&request, None).unwrap();
    let _agent = service.agent("a", "");
    eventually(|| is_all_free(&service));
}

#[test]
fn ranks_that_ignore_a_stop_are_killed_after_the_agents_own_limit() {
    let service = running_service();
    let _agent = service.launching_agent("a", "--max-grace-seconds 1");
    let job =
        run_remote(&service, "--gpus 1 --grace-seconds 86400", "trap '' TERM; echo up; sleep 600");
    eventually(|| job.output().contains("up"));
    job.signal(Signal::SIGTERM);
    job.finish().failed(143, "told to stop");
    eventually(|| is_all_free(&service));
}

#[test]
fn an_agent_may_start_before_its_service_and_outlasts_a_new_one() {
    let mut service = Service::stopped();
    let agent = Process::start(&mut service.caller("agent --node a --topology -"), PAIRS);
    eventually(|| agent.log().contains("trying again"));
    for _ in 0..2 {
        service.data = tempfile::tempdir().unwrap();
        service.start("");
        eventually(|| {
            service
                .client()
                .node("a")
                .is_ok_and(|node| node.agent.as_deref() == Some("reporting") && node.simulated)
        });
        service.stop(Signal::SIGKILL);
    }
    agent.signal(Signal::SIGTERM);
    agent.finish().succeeded();
}

#[test]
fn ranks_start_only_where_the_operator_allows_it_and_never_as_root_by_default() {
    let service = running_service();
    let _agent = service.agent("a", "");
    run_remote(&service, "--gpus 1", "true").finish().failed(1, "1 has no agent that starts ranks");
    let launch = service.call(
        "PUT",
        &format!("/v1/allocations/{}/launch", service.allocate(1).id),
        r#"{"command": ["true"]}"#,
    );
    assert_eq!(launch.body["code"], "no_launcher");
    service.cli("agent --topology - --launch-as root", PAIRS).failed(2, "add --allow-root");
    service
        .cli("agent --topology - --launch-as no-such-account", PAIRS)
        .failed(2, "has no account");
    service.cli("agent --topology - --node a/b", PAIRS).failed(2, "a node's name must be");
}

#[test]
#[ignore = "needs root; tests/agents/run runs it"]
fn ranks_run_under_their_account_without_the_agents_token() {
    let service = running_service();
    let mut command = service.caller("agent --node a --topology - --launch-as nobody");
    let _agent = Process::start(command.env("TIGHTKNIT_TOKEN", "the-agents-own"), PAIRS);
    eventually(|| service.client().node("a").is_ok_and(|node| node.launcher));
    let output =
        run_remote(&service, "--gpus 1 --directory /", "id -un; id -G; env").finish().succeeded();
    assert!(
        output.starts_with("[0] nobody\n[0] 65534\n") && !output.contains("the-agents-own"),
        "{output}"
    );
    let _owners = service.agent("b", "--launch-as-owner");
    run_remote(&service, "--gpus 1 --node b", "true")
        .finish()
        .failed(1, "the service needs tokens");
}

#[test]
fn a_job_on_two_nodes_gets_torchruns_variables_and_verifies_an_allreduce() {
    let service = running_service();
    let _agents = ["a", "b"].map(|node| service.launching_agent(node, ""));
    let script = format!(
        "echo at $RANK $LOCAL_RANK $GROUP_RANK $WORLD_SIZE $WORD; exec {} rank",
        env!("CARGO_BIN_EXE_tightknit")
    );
    let output = run_remote(&service, "--gpus 3 --containers 3 --env WORD=$(id)", &script)
        .finish()
        .succeeded();
    for rank in 0..9 {
        assert!(
            output.contains(&format!("[{rank}] at {rank} {} {} 9 $(id)\n", rank % 3, rank / 3)),
            "{output}"
        );
    }
    assert_eq!(output.matches(r#""verified":true"#).count(), 9);
    eventually(|| is_all_free(&service));
}

#[test]
fn output_arrives_whole_and_once_through_restarts_of_the_service() {
    let mut service = running_service();
    let _agents = ["a", "b"].map(|node| service.launching_agent(node, ""));
    let go = service.data.path().join("go");
    let script = format!(
        "[ $LOCAL_RANK = 0 ] || exit 0; seq 50000; until [ -e {} ]; do sleep 0.05; done; \
         seq 50001 100000",
        go.display()
    );
    let job = run_remote(&service, "--gpus 5 --containers 2", &script);
    eventually(|| !job.output().is_empty());
    service.stop(Signal::SIGKILL);
    service.start("");
    eventually(|| job.output().contains("[5] 50000\n"));
    service.stop(Signal::SIGKILL);
    fs::write(go, "").unwrap();
    service.start("");
    let output = job.finish().succeeded();
    for rank in ["[0] ", "[5] "] {
        assert!(
            output
                .lines()
                .filter_map(|line| line.strip_prefix(rank)?.parse::<u32>().ok())
                .eq(1..=100_000u32)
        );
    }
}

#[test]
fn a_failed_rank_a_signal_a_release_or_a_drain_stops_the_whole_job() {
    let service = running_service();
    let _first = service.launching_agent("a", "");
    let _second = service.launching_agent("b", "");
    let running = || {
        eventually(|| is_all_free(&service));
        let job = run_remote(&service, "--gpus 5 --containers 2", "echo up; exec sleep 600");
        eventually(|| job.output().matches("up").count() == 10);
        job
    };
    let failing =
        run_remote(&service, "--gpus 5 --containers 2", "[ $RANK = 7 ] && exit 42; exec sleep 600");
    failing.finish().failed(42, "rank 7 on GPU").failed(42, "on node b");

    let job = running();
    job.signal(Signal::SIGINT);
    job.finish().failed(130, "told to stop");

    let job = running();
    service.client().release(&service.client().allocations(None).unwrap().items[0].id).unwrap();
    job.finish().failed(1, "has been released");

    let job = running();
    service.cli("nodes drain b", "").succeeded();
    job.finish().failed(143, "node b is being drained");
    run_remote(&service, "--gpus 1 --node a --directory /no/such", "true")
        .finish()
        .failed(2, "a folder that every node has");
}

#[test]
fn a_restart_of_the_agent_forgets_no_fault_that_the_driver_reports() {
    let service = running_service();
    let fakes = Fakes::build(&[NVML]).with_own_uuids();
    let client = service.client();
    let arguments =
        format!("agent --node a --probe-seconds 1 --service http://{}", service.address);
    let becomes_free = |gpus: &[usize]| {
        let is_reporting = |node: &Node| node.agent.as_deref() == Some("reporting");
        eventually(|| client.node("a").is_ok_and(|node| is_reporting(&node) && node.free == gpus));
    };
    fakes.stage("recovery-1", "1");
    let first = Process::start(&mut fakes.tightknit(&arguments, "fabric"), "");
    becomes_free(&[0, 2, 3]);
    drop(first);

    // GPU 3 shows when the second agent has reported.
    fakes.stage("busy-3", "");
    let _second = Process::start(&mut fakes.tightknit(&arguments, "fabric"), "");
    becomes_free(&[0, 2]);
    let nodes = service.cli("nodes", "").succeeded();
    assert!(nodes.contains("GPU 1 is faulty: the driver's recovery action is a GPU reset"));
    fakes.unstage("recovery-1");
    becomes_free(&[0, 1, 2]);
}
