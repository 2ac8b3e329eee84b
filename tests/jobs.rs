//! Jobs through the real service, agents and command: their endings, recovery, logs and shells.

mod support;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use support::*;
use tightknit_client::{AttemptEnd, Client, Job, JobState};

/// A service with agents that run jobs, and a folder for the jobs' files.
struct Lab {
    service: Service,
    client: Client,
    agents: Vec<Process>,
}

impl Lab {
    fn with(nodes: &[&str]) -> Self {
        let mut service = Service::stopped();
        service.start("");
        let mut lab = Self { client: service.client(), service, agents: Vec::new() };
        for node in nodes {
            lab.start_agent(node, "");
        }
        lab
    }

    fn start_agent(&mut self, node: &str, arguments: &str) {
        let state = self.path(&format!("{node}.yaml"));
        let arguments = format!("--simulated-state {} {arguments}", state.display());
        self.agents.push(self.service.launching_agent(node, &arguments));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.service.data.path().join(name)
    }

    fn touch(&self, name: &str) {
        fs::write(self.path(name), "").unwrap();
    }

    fn start(&self, arguments: &str, script: &str) -> Process {
        let mut command = self.service.caller(&format!("{arguments} -- /bin/sh -c"));
        Process::start(command.arg(script).current_dir(self.path("")), "")
    }

    /// Submits a script, and returns the job's id.
    fn submit(&self, arguments: &str, script: &str) -> String {
        self.start(&format!("submit {arguments}"), script).finish().succeeded().trim().into()
    }

    fn cli(&self, arguments: &str) -> Outcome {
        self.service.cli(arguments, "")
    }

    fn wait(&self, id: &str) -> Outcome {
        self.cli(&format!("wait {id}"))
    }

    fn job(&self, id: &str) -> Job {
        self.client.job(id).unwrap()
    }

    fn log(&self, id: &str) -> String {
        String::from_utf8(self.client.logs(id, None).unwrap()).unwrap()
    }

    fn await_log(&self, id: &str, text: &str) {
        eventually(|| self.log(id).contains(text));
    }

    fn endings(&self, id: &str) -> Vec<AttemptEnd> {
        self.job(id).attempts.iter().filter_map(|attempt| attempt.ended).collect()
    }

    fn await_all_free(&self) {
        eventually(|| {
            self.client.nodes(None).unwrap().items.iter().all(|node| node.free.len() == 8)
        });
    }
}

/// A script that waits until a file exists.
fn until(file: &str) -> String {
    format!("until [ -e {file} ]; do sleep 0.05; done")
}

#[test]
fn a_job_runs_with_the_folder_and_variables_of_submit_which_no_reader_sees() {
    let lab = Lab::with(&["a"]);
    let script = "echo $WORD $TIGHTKNIT_JOB_ID $TIGHTKNIT_ATTEMPT $TIGHTKNIT_TOKEN$MASTER_PORT; \
                  pwd; printf end";
    let mut command =
        lab.service.caller("submit --name first --env MASTER_PORT=23507 -- /bin/sh -c");
    command.arg(script).env("WORD", "s3cret").env("TIGHTKNIT_TOKEN", "mine").current_dir("/usr");
    assert_eq!(run(&mut command, "").succeeded(), "1\n");
    assert_eq!(lab.wait("1").succeeded(), "Job 1 succeeded.\n");
    assert_eq!(lab.cli("logs 1").succeeded(), "s3cret 1 0 23507\n/usr\nend");

    let job = lab.service.call("GET", "/v1/jobs/1", "");
    assert_eq!((&job.body["name"], &job.body["exit_code"]), (&json!("first"), &json!(0)));
    assert_eq!(job.body["attempts"][0]["nodes"], json!(["a"]));
    let events = lab.cli("events").succeeded();
    assert_has(&events, &["job_submitted job 1 first", "job_started job 1", "job_ended job 1"]);
    let backup = String::from_utf8(lab.client.backup().unwrap()).unwrap();
    assert!(![job.text, events, backup].concat().contains("s3cret"));
    assert_has(&lab.cli("jobs").succeeded(), &["1 first succeeded default 1"]);
    lab.await_all_free();
}

#[test]
fn a_failure_is_retried_only_as_often_as_asked_and_keeps_each_log() {
    let lab = Lab::with(&["a"]);
    let id =
        lab.submit("--gpus 2 --retries 2", "echo try $TIGHTKNIT_ATTEMPT >&2; exit $((RANK * 3))");
    lab.wait(&id).failed(3, "on node a, rank 1 on GPU").failed(3, "it has no retry left");
    assert_eq!(lab.endings(&id), [AttemptEnd::Exited; 3]);
    assert_has(
        &lab.cli(&format!("logs {id} --attempt 1")).succeeded(),
        &["[0] try 1", "[1] try 1"],
    );
    lab.cli(&format!("logs {id} --attempt 3")).failed(2, "has no attempt 3");
}

#[test]
fn a_wrong_command_folder_or_file_fails_that_job_with_its_cause() {
    let lab = Lab::with(&["a"]);
    let id = lab.cli("submit -- no-such-program").succeeded();
    lab.wait(&id).failed(2, "cannot run \"no-such-program\"");
    assert!(lab.log(id.trim()).contains("No such file or directory"));
    lab.wait(&lab.submit("--directory /no/such", "true")).failed(2, "a folder that every node has");
    lab.wait(&lab.submit("--output /no/such/out", "true")).failed(2, "cannot write to");
    let full = lab.submit("--output /dev/full", "echo a; sleep 600");
    lab.wait(&full).failed(1, "No space left on device");

    lab.cli("submit --after 5 -- true").failed(2, "cycle of dependencies");
    lab.cli("submit --gpus 9 -- true").failed(1, "waiting would not help");
    lab.cli("submit --array 0-999999 -- true").failed(2, "the limit is 250000");
    lab.cli("submit --time 60 -- true").failed(2, "give a time with its unit");
    lab.cli("jobs 77").failed(2, "there is no job 77");
    assert_eq!(lab.submit("", "true"), "5");
    lab.wait("5").succeeded();
}

#[test]
fn commands_with_huge_names_do_not_keep_their_node_from_reporting() {
    let lab = Lab::with(&["a"]);
    let job = json!({"request": {"gpus": 1}, "command": ["\"".repeat(400_000)], "array": "0-7"});
    let agent = &lab.agents[0];
    // All eight tasks then start together, and their exits share a report.
    agent.signal(Signal::SIGSTOP);
    assert_eq!(lab.service.call("POST", "/v1/jobs", &job.to_string()).status, 201);
    agent.signal(Signal::SIGCONT);
    lab.wait("1").failed(2, "File name too long");
    assert_eq!(lab.endings("1_7"), [AttemptEnd::Exited]);
}

#[test]
fn a_log_comes_whole_though_its_agent_hangs_and_is_replaced() {
    let mut lab = Lab::with(&["a"]);
    let id = lab.submit("", "echo whole");
    lab.wait(&id).succeeded();
    lab.await_all_free();
    std::thread::sleep(Duration::from_secs(1));
    lab.agents[0].signal(Signal::SIGSTOP);
    let reader = Process::start(&mut lab.service.caller(&format!("logs --follow {id}")), "");
    // The service gives the order, and gives it again after 10 s.
    std::thread::sleep(Duration::from_secs(12));
    lab.agents.clear();
    lab.start_agent("a", "");
    assert_eq!(reader.finish().succeeded(), "whole\n");
}

#[test]
fn the_same_key_gives_the_same_job_through_a_restart() {
    let mut lab = Lab::with(&["a"]);
    let first = lab.submit("--key k", "true");
    lab.wait(&first).succeeded();
    lab.service.stop(Signal::SIGKILL);
    lab.service.start("");
    assert_eq!(lab.submit("--key k", "true"), first);
    lab.start("submit --key k", "false").finish().failed(2, "used for a different request");
}

#[test]
fn an_array_keeps_its_cap_and_its_dependents_follow_its_outcome() {
    let lab = Lab::with(&["a"]);
    let script = format!(
        "echo job $TIGHTKNIT_ARRAY_INDEX; {}; [ $TIGHTKNIT_ARRAY_INDEX != 4 ]",
        until("go")
    );
    let array = lab.submit("--array 0-9%3 --output out-%a", &script);
    let after_success = lab.submit(&format!("--after {array}"), "true");
    let after_end = lab.submit(&format!("--after-any {array}"), "true");
    let after_one = lab.submit(&format!("--after {array}_0"), "true");
    lab.cli(&format!("cancel {array}_7")).succeeded();
    assert_has(
        &lab.cli("jobs").succeeded(),
        &["6 queued, 3 running, 1 cancelled", "it waits for job 1"],
    );

    lab.touch("go");
    lab.wait(&array).failed(1, "job 1_4 failed");
    lab.wait(&after_success).failed(1, "job 1, which it waited for, did not succeed");
    lab.wait(&format!("{after_end} {after_one}")).succeeded();
    assert_has(
        &lab.cli("jobs 1 --state failed").succeeded(),
        &["8 succeeded, 1 failed", "1_4 sh failed"],
    );
    assert_eq!(fs::read_to_string(lab.path("out-9")).unwrap(), "job 9\n");
    assert!(!lab.path("out-7").exists());
    assert_eq!(lab.service.call("GET", "/v1/jobs?state=done", "").status, 422);
    lab.cli("logs 1").failed(2, "such as 1_4, which failed");
    assert_has(&lab.cli("jobs 1_4").succeeded(), &["GPUs 1 simulated"]);
}

#[test]
fn a_notice_is_not_cut_short_and_the_job_runs_again_without_a_retry() {
    let mut lab = Lab::with(&[]);
    lab.start_agent("a", "--max-grace-seconds 0");
    let script = format!(
        "[ $TIGHTKNIT_ATTEMPT = 1 ] && exec cat saved; trap 'echo saving; {}; echo step 7 >saved; \
         exit 0' TERM; echo up; sleep 600 & wait",
        until("go")
    );
    let id = lab.submit("--grace-seconds 0", &script);
    let follower = Process::start(&mut lab.service.caller(&format!("logs --follow {id}")), "");
    eventually(|| follower.output().contains("up"));
    lab.start_agent("b", "");
    lab.cli("nodes drain a --grace-seconds 3600").succeeded();
    lab.await_log(&id, "saving");
    std::thread::sleep(Duration::from_secs(1));
    lab.touch("go");

    assert_eq!(follower.finish().succeeded(), "up\nsaving\nstep 7\n");
    lab.wait(&id).succeeded();
    let story = lab.cli(&format!("jobs {id}")).succeeded();
    assert_has(
        &story,
        &["on a preempted: node a is being drained", "on b exited: it exited with 0"],
    );
}

#[test]
fn a_job_that_outlasts_its_notice_or_its_limit_is_killed() {
    let lab = Lab::with(&["a"]);
    let script = "trap '' TERM; echo up; sleep 600";
    let limited = lab.submit("--time 1s --grace-seconds 0 --retries 3", script);
    lab.wait(&limited);
    assert_eq!(
        (lab.job(&limited).state, lab.endings(&limited)),
        (JobState::Failed, vec![AttemptEnd::TimedOut])
    );

    let id = lab.submit("--no-requeue", script);
    lab.await_log(&id, "up");
    lab.cli("nodes drain a --grace-seconds 1").succeeded();
    lab.wait(&id).failed(137, "node a is being drained; it may not be requeued");
    lab.await_all_free();
}

#[test]
fn a_job_leaves_a_faulty_gpu_and_a_killed_supervisor_behind() {
    let lab = Lab::with(&["a", "b"]);
    let script = "[ $TIGHTKNIT_ATTEMPT = 2 ] && exit; setsid sleep 600 & \
                  echo attempt $TIGHTKNIT_ATTEMPT $PPID $!; wait";
    let id = lab.submit("", script);
    lab.await_log(&id, "attempt 0");
    let place = lab.job(&id).allocation.unwrap().containers.remove(0);
    fs::write(lab.path(&format!("{}.yaml", place.node)), format!("faulty: {:?}", place.gpus))
        .unwrap();

    lab.await_log(&id, "attempt 1");
    assert_ne!(lab.job(&id).attempts[1].nodes, [place.node]);
    let numbers =
        Vec::from_iter(lab.log(&id).split_whitespace().skip(2).map(|word| word.parse().unwrap()));
    kill(Pid::from_raw(numbers[0]), Signal::SIGKILL).unwrap();
    lab.wait(&id).succeeded();
    assert_eq!(lab.endings(&id), [AttemptEnd::GpuFault, AttemptEnd::NodeLost, AttemptEnd::Exited]);
    assert!(has_ended(numbers[1]));
}

/// Whether a process is gone, or only waits to be reaped.
fn has_ended(process: i32) -> bool {
    fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default().is_empty()
}

#[test]
fn cancelling_kills_what_a_job_has_left_even_without_its_variables() {
    let lab = Lab::with(&["a"]);
    let id =
        lab.submit("--gpus 8 --per container", "(env -i setsid sleep 600 & echo $!); sleep 600");
    let queued = lab.submit("", "echo ran >ran");
    lab.await_log(&id, "\n");
    lab.cli(&format!("cancel {queued} 99 {id}")).failed(2, "there is no job 99");
    lab.wait(&id).failed(143, "it was cancelled");
    assert!(has_ended(lab.log(&id).trim().parse().unwrap()));
    assert_eq!((lab.job(&queued).state, lab.job(&queued).attempts.len()), (JobState::Cancelled, 0));
    lab.await_all_free();
}

#[test]
fn restarts_of_the_agent_and_the_service_disturb_no_job_and_lose_no_exit() {
    let mut lab = Lab::with(&["a"]);
    let script = |file: &str| {
        format!("echo started >>starts; seq 3; {}; seq 4 6; touch {file}-seen; exit 7", until(file))
    };
    let ends_meanwhile = lab.submit("", &script("first"));
    let runs_on = lab.submit("", &script("second"));
    let is_cancelled = lab.submit("", &script("never"));
    for id in [&ends_meanwhile, &runs_on, &is_cancelled] {
        lab.await_log(id, "3\n");
    }
    lab.agents.clear();
    lab.service.stop(Signal::SIGKILL);
    lab.touch("first");
    eventually(|| lab.path("first-seen").exists());
    lab.service.start("");
    lab.start_agent("a", "");
    lab.wait(&ends_meanwhile).failed(7, "exit status: 7");

    let agent = lab.agents.remove(0);
    agent.signal(Signal::SIGTERM);
    agent.finish().succeeded();
    lab.start_agent("a", "");
    lab.touch("second");
    lab.wait(&runs_on).failed(7, "exit status: 7");
    lab.cli(&format!("cancel {is_cancelled}")).succeeded();
    lab.wait(&is_cancelled).failed(143, "cancelled");
    assert_eq!([lab.log(&ends_meanwhile), lab.log(&runs_on)], ["1\n2\n3\n4\n5\n6\n"; 2]);
    assert_eq!(fs::read_to_string(lab.path("starts")).unwrap(), "started\n".repeat(3));
}

#[test]
fn a_node_that_lost_its_state_starts_nothing_twice_and_a_failures_tail_outlives_it() {
    let mut lab = Lab::with(&["a"]);
    let failed = lab.submit("", "seq 100000; echo the cause; exit 3");
    lab.wait(&failed).failed(3, "exit status: 3");
    let running = lab.submit("--no-requeue", "echo up >>starts; echo up; sleep 600");
    lab.await_log(&running, "up");
    lab.agents.clear();
    fs::remove_dir_all(lab.path("tightknit")).unwrap();
    lab.start_agent("a", "");

    lab.wait(&running).failed(75, "its agent lost its state");
    assert_eq!(fs::read_to_string(lab.path("starts")).unwrap(), "up\n");
    let log = lab.log(&failed);
    assert!(log.starts_with("tightknit: only the end of the log of node a"), "{log}");
    assert!(log.ends_with("100000\nthe cause\n"));
}

#[test]
fn a_talkative_job_needs_no_reader_and_its_log_stays_within_the_limit() {
    let mut lab = Lab::with(&[]);
    lab.start_agent("a", "--max-log-mib 1");
    let id = lab.submit("", "seq 500000");
    lab.wait(&id).succeeded();
    let log = lab.log(&id);
    assert!(log.lines().next().unwrap().contains("of output were dropped here"));
    assert!((1 << 19..1 << 20).contains(&log.len()) && log.ends_with("\n500000\n"));
}

#[test]
fn a_launch_that_nobody_reads_ends_with_its_exit_code() {
    let lab = Lab::with(&["a"]);
    let id = lab.service.allocate(1).id;
    let launch = r#"{"command": ["sh", "-c", "seq 300000; exit 4"]}"#;
    assert_eq!(
        lab.service.call("PUT", &format!("/v1/allocations/{id}/launch"), launch).status,
        204
    );
    eventually(|| lab.client.allocation(&id).unwrap().exit_code == Some(4));

    // A reader that comes late still gets all of the output, and then the exit.
    let mut taken = tightknit_client::Taken::default();
    let mut characters = 0;
    let exit = loop {
        let mut outputs = lab.client.read_output(&id, &taken, DEADLINE).unwrap();
        let Some(output) = outputs.nodes.remove("a") else { continue };
        characters += output.chunks.iter().map(|chunk| chunk.base64.len()).sum::<usize>();
        taken.taken.insert("a".into(), output.end());
        if let Some(exit) = output.exit {
            break exit;
        }
    };
    assert_eq!(exit.code, 4);
    assert!(characters > 300_000 * "[0] 99999\n".len() * 4 / 3);
}

#[test]
fn the_rank_that_its_clique_lost_is_blamed_though_others_exit_first() {
    let lab = Lab::with(&["a", "b"]);
    let bench = format!(
        "{} bench allreduce --join --iterations 2 --bytes 1024",
        env!("CARGO_BIN_EXE_tightknit")
    );
    // Rank 7 leaves after the first size, and takes its time to exit.
    let script = format!("[ $RANK = 7 ] || exec {bench},2048; {bench}; sleep 2; exit 42");
    let id = lab.submit("--gpus 5 --containers 2", &script);
    lab.wait(&id).failed(42, "on node b, rank 7");
    assert_eq!(lab.job(&id).attempts[0].rank, Some(7));
}

#[test]
fn a_rank_that_stalls_is_blamed_though_only_the_others_exit() {
    let lab = Lab::with(&["a"]);
    let script = format!(
        "RUST_LOG=info {} bench allreduce --join --bytes 1024 --warm-up 10000000 2>>log & \
         if [ $RANK = 1 ]; then until [ $(grep -c joined log) = 3 ]; do sleep 0.05; done; \
         kill -STOP $!; fi; wait $!",
        env!("CARGO_BIN_EXE_tightknit")
    );
    lab.touch("log");
    let id = lab.submit("--gpus 3 --env TIGHTKNIT_TIMEOUT_SECONDS=5", &script);
    lab.wait(&id).failed(143, "did not answer the others");
    assert_eq!(lab.job(&id).attempts[0].rank, Some(1));
}

#[test]
fn one_process_for_each_container_gets_what_torchrun_reads() {
    let lab = Lab::with(&["a", "b"]);
    let script =
        "echo $PET_NODE_RANK of $PET_NNODES with $PET_NPROC_PER_NODE on $CUDA_VISIBLE_DEVICES";
    let output = lab
        .start("run --remote --gpus 8 --containers 2 --per container", script)
        .finish()
        .succeeded();
    assert_has(&output, &["[0] 0 of 2 with 8 on 0,1,2,3,4,5,6,7", "[8] 1 of 2 with 8 on"]);
    assert_eq!(output.lines().count(), 2);
}

#[test]
fn run_sends_whoever_starts_a_shell_to_the_command_for_that() {
    let lab = Lab::with(&["n0"]);
    assert!(lab.cli("run --remote --gpus 2 -- sh -i").stderr.contains("use `tightknit shell`"));
    assert!(!lab.cli("run --remote --gpus 2 -- sh -c true").stderr.contains("tightknit shell"));
}

#[test]
fn run_waits_only_if_told_to_and_a_raised_priority_goes_first() {
    let lab = Lab::with(&["a"]);
    let holder = lab.service.allocate(8).id;
    lab.start("run --remote --gpus 8", "true").finish().failed(1, "add --wait");
    let remote = lab.start("run --remote --wait --gpus 8", "echo remote >>order");
    eventually(|| remote.log().contains("waiting: job 1"));
    let local = lab.start("run --wait --gpus 8 --node a --per container", "echo local >>order");
    eventually(|| local.log().contains("waiting: allocation"));
    let hung_up = lab.start("run --remote --wait --gpus 8", "echo never >>order");
    eventually(|| hung_up.log().contains("waiting: job 2"));
    hung_up.signal(Signal::SIGHUP);
    hung_up.finish().failed(129, "told to stop");
    let urgent = lab.submit("--gpus 8 --per container", "echo urgent >>order");
    assert_has(
        &lab.cli(&format!("jobs {urgent} --priority 5")).succeeded(),
        &["priority 5", "number 1"],
    );

    lab.client.release(&holder).unwrap();
    remote.finish().succeeded();
    local.finish().succeeded();
    let order = fs::read_to_string(lab.path("order")).unwrap();
    assert_eq!(order, format!("urgent\n{}local\n", "remote\n".repeat(8)));
}

#[test]
fn a_shell_has_a_terminal_of_our_size_and_outlasts_restarts() {
    let mut lab = Lab::with(&["a"]);
    let size = Winsize { ws_row: 33, ws_col: 101, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = openpty(&size, None).unwrap();
    let end = || Stdio::from(terminal.slave.try_clone().unwrap());
    let mut command = lab.service.caller("shell --gpus 2");
    let mut shell = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
    let mut keyboard = File::from(terminal.master);
    let mut screen = keyboard.try_clone().unwrap();
    let (sender, shown) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = screen.read(&mut buffer) {
            let _ = sender.send(String::from_utf8_lossy(&buffer[..length]).into_owned());
        }
    });
    let mut type_and_await = |keys: &str, wanted: &str| {
        keyboard.write_all(keys.as_bytes()).unwrap();
        let mut text = String::new();
        while !text.contains(wanted) {
            text += &shown
                .recv_timeout(DEADLINE)
                .unwrap_or_else(|_| panic!("no {wanted:?} in {text:?}"));
        }
    };

    type_and_await("echo $(stty size) $CUDA_VISIBLE_DEVICES\n", "33 101 0,1");
    type_and_await("sh -c 'echo $((6 * 7)); exec sleep 600'\n", "42");
    lab.agents.clear();
    lab.service.stop(Signal::SIGKILL);
    lab.service.start("");
    lab.start_agent("a", "");
    type_and_await("\x03", "^C");
    type_and_await("exit 5\n", "exit status: 5");
    assert_eq!(shell.wait().unwrap().code(), Some(5));
    lab.await_all_free();

    let piped = lab.service.cli("shell", "echo $((6 * 7))\n");
    assert!(piped.succeeded().contains("42"));
}

#[test]
fn only_a_jobs_user_and_admins_see_its_command_or_type_on_its_terminal() {
    let mut service = Service::stopped();
    let file = service.data.path().join("tokens");
    let token = |arguments: &str| {
        let made = run(tightknit(&format!("token {arguments} --file")).arg(&file), "");
        format!("Bearer {}", made.succeeded().trim())
    };
    let owner = token("user-a --role user --queues default");
    let other = token("user-b --role user --queues default");
    let admin = token("operator --role admin");
    let node = token("a --role node");
    service.start(&format!("--tokens {}", file.display()));
    let call = |token: &str, method: &str, path: &str, body: &str| {
        service.call_with(&[("authorization", token)], method, path, body)
    };
    call(&node, "PUT", "/v1/nodes/a", PAIRS);
    let headers = [("authorization", node.as_str()), ("tightknit-capabilities", "jobs")];
    service.call_with(&headers, "PUT", "/v1/nodes/a/report", r#"{"launch_address": "127.0.0.1"}"#);
    let job = r#"{"request": {"gpus": 1}, "command": ["login", "hunter2"], "terminal": true}"#;
    let allocation = call(&owner, "POST", "/v1/jobs", job).body["allocation"]["id"].clone();
    let terminal = format!("/v1/allocations/{}/terminal", allocation.as_str().unwrap());

    let sees_command = |token: &str| call(token, "GET", "/v1/jobs/1", "").text.contains("hunter2");
    assert_eq!([&owner, &admin, &other].map(|token| sees_command(token)), [true, true, false]);
    assert_eq!(call(&other, "PUT", &terminal, "{}").status, 403);
    assert_eq!(call(&owner, "PUT", &terminal, "{}").status, 204);
}

#[test]
fn an_idle_job_is_listed_by_name_and_then_timed_out_without_a_requeue() {
    let lab = Lab::with(&["a"]);
    lab.service.cli("queues load -", "queues: [{name: default, max_idle_seconds: 1}]").succeeded();
    let id = lab.submit("--gpus 1 --name train", "echo started; exec sleep 600");
    lab.await_log(&id, "started");
    assert_has(&lab.cli("list").succeeded(), &[&format!("{id} (train) granted")]);

    fs::write(lab.path("a.yaml"), "utilization: {0: 0}").unwrap();
    eventually(|| lab.job(&id).state == JobState::Failed);
    assert_eq!(lab.endings(&id), [AttemptEnd::TimedOut]);
}
