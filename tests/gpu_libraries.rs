//! The NCCL path against our fakes, which compute the values. `tests/nccl` has the real NCCL.

mod support;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use support::fakes::{CUDA, Fakes, NCCL, NVML, OLD_NCCL};
use support::ranks::Meeting;
use support::*;
use tightknit_client::env;
use tightknit_collectives::Transport;

#[test]
fn with_gpus_the_demo_and_the_selftest_run_on_nccl() {
    let fakes = Fakes::build(&[NVML, CUDA, NCCL]);
    let demo = run(&mut fakes.tightknit("demo", "mesh"), "").succeeded();
    assert!(demo.contains("this machine's 8 GPUs") && demo.contains("over NCCL"), "{demo}");
    let selftest = run(&mut fakes.tightknit("selftest", "mesh"), "").succeeded();
    assert!(
        selftest.contains("made by NCCL 2.99.1")
            && selftest.contains("verified on 8 ranks over nccl")
            && selftest.contains("cases verified alone")
            && selftest.contains("cases verified on 8 ranks"),
        "{selftest}"
    );
    let simulated = run(&mut fakes.tightknit("demo -", "mesh"), PAIRS).succeeded();
    assert!(simulated.contains("over shared memory"), "{simulated}");
}

#[test]
fn without_nccl_the_demo_falls_back_aloud_and_the_selftest_fails() {
    let fakes = Fakes::build(&[NVML, CUDA]);
    let without_nccl = |arguments| {
        run(
            fakes.tightknit(arguments, "mesh").env("TIGHTKNIT_NCCL_LIBRARY", fakes.path("absent")),
            "",
        )
    };
    let demo = without_nccl("demo");
    assert!(demo.stderr.contains("using host memory, not the GPUs: cannot load NCCL"), "{demo:#?}");
    assert!(demo.succeeded().contains("over shared memory"));
    assert!(
        without_nccl("selftest")
            .failed(1, "cannot run NCCL")
            .stdout
            .contains("pip install nvidia-nccl")
    );
}

#[test]
fn on_one_gpu_the_selftest_sweeps_two_ranks_that_share_it() {
    let fakes = Fakes::build(&[NVML, CUDA, NCCL]);
    let shown = run(&mut fakes.tightknit("selftest", "single"), "").succeeded();
    assert!(
        shown.contains("cases verified on 2 ranks that share the GPU")
            && shown.contains("multiple of bare NCCL"),
        "{shown}"
    );
}

#[test]
fn the_selftest_judges_the_health_of_visible_gpus_only() {
    let fakes = Fakes::build(&[NVML, CUDA, NCCL]).with_own_uuids();
    fakes.stage("remap-0", "failed");
    let selftest = |visible| {
        run(fakes.tightknit("selftest", "switch").env("CUDA_VISIBLE_DEVICES", visible), "")
    };
    let shown = selftest("2,3").succeeded();
    assert!(shown.contains("health: all visible GPUs are healthy; GPU2"), "{shown}");
    let shown = selftest("0,3").failed(1, "cannot run NCCL").stdout;
    assert!(shown.contains("FAILED  health: GPU0"), "{shown}");
}

#[test]
fn every_operation_is_right_on_nccl() {
    let (new, old) = (Fakes::build(&[CUDA, NCCL]), Fakes::build(&[CUDA, OLD_NCCL]));
    // The selftest has swept 2 and 8.
    for (size, fakes) in [(1, &new), (3, &old), (4, &new), (5, &new), (6, &old), (7, &new)] {
        for rank in start_ranks(fakes, size, |_| "rank --sweep", &[]) {
            let report = rank.finish().json();
            assert!(
                report["transport"] == "nccl" && report["swept"].as_u64() > Some(900),
                "{report}"
            );
        }
    }
}

#[test]
fn bench_on_nccl_takes_free_gpus_and_times_bare_calls_too() {
    let fakes = Fakes::build(&[NVML, CUDA, NCCL]);
    let bench = |ranks| {
        run(&mut fakes.tightknit(&format!("bench allreduce --transport nccl --ranks {ranks} --bytes 64 --iterations 40 --format json"), "switch"), "")
    };
    let report = bench(2).json();
    assert!(
        report["transport"] == "nccl" && report["results"][0]["bare_nccl_us"].as_f64() > Some(0.0),
        "{report}"
    );
    bench(5).failed(1, "no fit");
}

fn start_ranks(
    fakes: &Fakes,
    size: usize,
    arguments: impl Fn(usize) -> &'static str,
    variables: &[(&str, &str)],
) -> Vec<Process> {
    let meeting = Meeting::new(size, Transport::Nccl);
    let start = |rank| {
        meeting
            .start(rank, fakes.tightknit(arguments(rank), "none").envs(variables.iter().copied()))
    };
    (0..size).map(start).collect()
}

#[test]
fn a_fault_inside_nccl_fails_the_check_and_is_named() {
    let fakes = Fakes::build(&[NVML, CUDA, NCCL]);
    run(fakes.tightknit("selftest", "switch").env("FAKE_FAULT", "wrong-sum"), "")
        .failed(1, "rank 1 got a wrong sum");
    let stalled = "rank 1 did not take part";
    let cases = [
        ("error", "rank 1 failed", "an operation on NCCL failed: system error: the fake says no"),
        ("freeze", stalled, stalled),
        ("hang", "nothing moved for 3s", "nothing moved for 3s"),
    ];
    for (fault, others_hear, it_hears) in cases {
        let ranks = start_ranks(
            &fakes,
            3,
            |_| "rank",
            &[("FAKE_FAULT", fault), (env::TIMEOUT_SECONDS, "3")],
        );
        for (rank, process) in ranks.into_iter().enumerate() {
            process.finish().failed(1, if rank == 1 { it_hears } else { others_hear });
        }
    }
}

#[test]
fn on_nccl_a_killed_stopped_or_mismatched_rank_is_named_and_the_work_aborted() {
    const SUMS: &str = "bench allreduce --join --bytes 64 --iterations 10000000 --warm-up 0";
    let cases = [
        (Some(Signal::SIGKILL), SUMS, "120", "rank 2 exited"),
        (Some(Signal::SIGSTOP), SUMS, "3", "rank 2 did not take part"),
        (
            None,
            "bench reduce --join --bytes 64 --warm-up 1",
            "120",
            "rank 2 called reduce (sum) to rank 0 of 16 f32",
        ),
        (None, "bench barrier --join", "3", "rank 2 "),
    ];
    for (signal, odd, seconds, message) in cases {
        let fakes = Fakes::build(&[CUDA, NCCL]);
        let mut ranks = start_ranks(
            &fakes,
            4,
            |rank| if rank == 2 { odd } else { SUMS },
            &[(env::TIMEOUT_SECONDS, seconds)],
        );
        let victim = ranks.remove(2);
        if let Some(signal) = signal {
            eventually(|| fakes.path("running-2").exists());
            victim.signal(signal);
        }
        ranks.into_iter().for_each(|rank| _ = rank.finish().failed(1, message));
        assert!(
            [0, 1, 3].iter().any(|rank| fakes.path(&format!("aborted-{rank}")).exists()),
            "{message}"
        );
    }
}

#[test]
fn ranks_die_with_the_process_that_started_them() {
    let fakes = Fakes::build(&[NVML, CUDA, NCCL]);
    let demo = Process::start(fakes.tightknit("demo", "mesh").env("FAKE_FAULT", "freeze"), "");
    let children =
        || fs::read_to_string(format!("/proc/{0}/task/{0}/children", demo.id())).unwrap();
    eventually(|| children().split_whitespace().count() == 4);
    demo.signal(Signal::SIGKILL);
    // The ranks share its standard error, which ends only when the last of them has.
    assert_eq!(demo.finish().stderr, "");
}

#[test]
fn nccl_is_found_inside_a_wheel() {
    let fakes = Fakes::build(&[NVML, CUDA, NCCL]);
    let packages = fakes.path("venv/lib/python3.99/site-packages");
    let library = packages.join("nvidia/nccl/lib").join(NCCL.1);
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    fs::rename(fakes.path(NCCL.1), &library).unwrap();
    // It hides any NCCL that this machine has on its library path.
    fs::write(fakes.path(NCCL.1), "not a library").unwrap();
    fs::write(fakes.path("python3"), format!("#!/bin/sh\necho {}\n", packages.display())).unwrap();
    fs::set_permissions(fakes.path("python3"), fs::Permissions::from_mode(0o755)).unwrap();
    for (variable, value) in
        [("VIRTUAL_ENV", fakes.path("venv")), ("PYTHONPATH", packages), ("PATH", fakes.path(""))]
    {
        let shown = run(fakes.tightknit("selftest", "none").env(variable, value), "").stdout;
        assert!(shown.contains(library.to_str().unwrap()), "{variable}: {shown}");
    }
}

#[test]
fn a_wheels_nccl_comes_before_the_systems() {
    let fakes = Fakes::build(&[NVML, CUDA, NCCL]);
    let library = fakes.path("packages/nvidia/nccl/lib").join(NCCL.1);
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    fs::copy(fakes.path(NCCL.1), &library).unwrap();
    let mut selftest = fakes.tightknit("selftest", "none");
    let shown = run(selftest.env("PYTHONPATH", fakes.path("packages")), "").stdout;
    assert!(shown.contains(library.to_str().unwrap()), "{shown}");
}

#[test]
fn nccls_log_breaks_no_report_and_a_failed_ranks_log_is_shown() {
    let fakes = Fakes::build(&[NVML, CUDA, NCCL]).with_own_uuids();
    let logging = |arguments| {
        let mut command = fakes.tightknit(arguments, "switch");
        command.env("NCCL_DEBUG", "INFO");
        command
    };
    run(&mut logging("demo"), "").succeeded();
    run(&mut logging("bench allreduce --transport nccl --bytes 64 --iterations 20"), "")
        .succeeded();
    for rank in start_ranks(&fakes, 2, |_| "rank", &[("NCCL_DEBUG", "INFO")]) {
        let output = rank.finish().succeeded();
        assert!(output.lines().any(|line| line.starts_with(r#"{"rank":"#)), "{output}");
    }
    run(logging("demo").env("FAKE_FAULT", "wrong-sum"), "")
        .failed(1, "its last output:")
        .failed(1, "NCCL INFO Abort COMPLETE");
}

#[test]
fn a_survivor_in_a_slow_call_gets_an_error_and_one_that_is_stuck_exits_with_the_cause() {
    let stuck_message = "rank 0 exited or left the clique; NCCL did not return from allreduce";
    for (fault, message) in [("slow", "rank 0 exited"), ("stuck", stuck_message)] {
        let fakes = Fakes::build(&[CUDA, NCCL]);
        let variables = [("FAKE_FAULT", fault), (env::TIMEOUT_SECONDS, "10")];
        let mut ranks = start_ranks(&fakes, 2, |_| "rank", &variables);
        eventually(|| fakes.path("running-1").exists());
        ranks[0].signal(Signal::SIGKILL);
        ranks.remove(1).finish().failed(1, message);
    }
}

#[test]
fn bare_nccl_is_timed_on_as_many_calls_as_we_are() {
    for nccl in [NCCL, OLD_NCCL] {
        let fakes = Fakes::build(&[NVML, CUDA, nccl]).with_own_uuids();
        let bench = "bench allreduce --transport nccl --bytes 64 --iterations 40 --warm-up 5";
        run(&mut fakes.tightknit(bench, "switch"), "").succeeded();
        // Each side warms up and is timed, and one more call of ours is verified.
        let launches = fs::read_to_string(fakes.path("launches-0")).unwrap();
        assert_eq!(launches, (2 * (5 + 40) + 1).to_string(), "{}", nccl.0);
    }
}

#[test]
fn the_demo_the_selftest_and_bench_keep_to_the_visible_gpus() {
    let fakes = Fakes::build(&[NVML, CUDA, NCCL]).with_own_uuids();
    let within =
        |arguments| run(fakes.tightknit(arguments, "mesh").env("CUDA_VISIBLE_DEVICES", "6,7"), "");
    let demo = within("demo").succeeded();
    assert!(demo.contains("on GPU 6: first sum") && demo.contains("on GPU 7: first sum"), "{demo}");
    let selftest = within("selftest").succeeded();
    assert!(selftest.contains("verified on 2 ranks over nccl"), "{selftest}");
    within("bench allreduce --transport nccl --ranks 3")
        .failed(1, "CUDA_VISIBLE_DEVICES hides GPU 0,1,2,3,4,5");
}
