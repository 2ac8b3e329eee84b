//! `tightknit simulate`, on traces small enough to work out by hand.

mod support;

use serde_json::{Value, json};
use support::*;

const PAIRS_NODE: &str = "name,gpus,topology\na,8,pairs\n";

fn simulate(nodes: &str, jobs: &str, arguments: &str) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, nodes).unwrap();
    run(tightknit(&format!("simulate --jobs - {arguments} --nodes")).arg(file.path()), jobs)
}

/// One field of each rule's result.
fn column(report: &Value, field: &str) -> Value {
    report["results"].as_array().unwrap().iter().map(|result| result[field].clone()).collect()
}

#[test]
fn the_figures_are_those_worked_out_by_hand() {
    // The pair takes GPUs 1 and 2 under the rules that go by index. The whole node waits 90 s.
    let report =
        simulate(PAIRS_NODE, "submit,duration,gpus\n0,100,1\n0,100,2\n10,100,8\n", "--format json")
            .json();
    assert_eq!(
        column(&report, "policy"),
        json!([
            "tightknit",
            "first-fit",
            "best-fit",
            "hadoop",
            "nvidia",
            "slurm",
            "kueue",
            "kueue-balanced"
        ])
    );
    assert_eq!(
        column(&report, "worse_than_ideal"),
        json!([0.0, 0.5, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0])
    );
    assert_eq!(column(&report, "cost_over_ideal"), json!([1.0, 5.5, 5.5, 1.0, 1.0, 1.0, 1.0, 1.0]));
    let ours = &report["results"][0];
    assert_eq!(ours["utilisation"], json!(11.0 / 16.0));
    assert_eq!(ours["fragmentation"], json!(1.0));
    assert_eq!(
        ours["wait_seconds"],
        json!({"mean": 30.0, "median": 0.0, "p95": 90.0, "max": 90.0})
    );
    assert_eq!(ours["makespan_seconds"], json!(200.0));
    assert_eq!(report["simulated"], json!(true));
}

#[test]
fn a_lopsided_gang_is_narrower_and_one_over_two_racks_is_wider() {
    let nodes = "name,gpus,topology,count,rack\na,8,switch,1,r0\nb,8,switch,2,r1\n";
    let jobs = "submit,duration,gpus,containers\n0,10,1,10\n";
    let arguments = "--format json --policies tightknit,first-fit,kueue,kueue-balanced";
    let report = simulate(nodes, jobs, arguments).json();
    assert_eq!(column(&report, "narrower_than_ideal"), json!([0.0, 1.0, 1.0, 0.0]));
    assert_eq!(column(&report, "wider_than_ideal"), json!([0.0, 1.0, 0.0, 0.0]));
    assert_eq!(column(&report, "narrower_or_wider"), json!([0.0, 1.0, 1.0, 0.0]));
}

#[test]
fn every_format_of_one_trace_gives_one_result() {
    let results =
        |jobs: &str| simulate("gpus,count\n8,2", jobs, "--format json").json()["results"].clone();
    let plain = results("submit,duration,gpus,containers\n0,3600,1,1\n60,90000,8,2\n");
    for jobs in [
        "\u{FEFF}My jobs\r\n\r\n\
         Submit;Duration;GPUs;Containers\r\n\
         2026-01-31 09:01:00;1-01:00:00;8;2\r\n\
         ;;;\r\n\
         2026-01-31T09:00:00;01:00:00;1,0;\r\n",
        "JobID|Submit|Elapsed|NNodes|AllocTRES\n\
         1|2026-01-31T09:00:00|01:00:00|1|cpu=4,gres/gpu:a100=1,gres/gpu=1,node=1\n\
         1.batch|2026-01-31T09:00:00|01:00:00|1|cpu=4,gres/gpu=1,node=1\n\
         2|2026-01-31T09:01:00|1-01:00:00|2|gres/gpu=16,node=2\n\
         3|2026-01-31T09:02:00|00:00:00|1|\n\
         4|2026-01-31T09:03:00|00:10:00|1|cpu=1,node=1\n",
        "$ sacct -X -o JobID,Submit,Elapsed,AllocTRES%20\n\
         JobID              Submit    Elapsed            AllocTRES \n\
         ----- ------------------- ---------- -------------------- \n\
         1     2026-01-31T09:00:00   01:00:00    gres/gpu=1,node=1 \n\
         2     2026-01-31T09:01:00 1-01:00:00   gres/gpu=16,node=2 \n",
    ] {
        assert_eq!(results(jobs), plain, "{jobs}");
    }
}

#[test]
fn alibabas_columns_are_read_and_what_was_assumed_is_said() {
    let nodes = "sn,cpu_milli,gpu,model\nn0,96000,8,G2\nn1,32000,0,\n";
    let pods = "name,num_gpu,gpu_milli,creation_time,deletion_time,scheduled_time\n\
                a,1,460,0,50,0\n\
                b,0,0,0,9,0\n\
                c,2,1000,5,50,\n";
    let table = simulate(nodes, pods, "--topology g2=mesh").succeeded();
    for part in ["2 jobs on 1 node with 8 simulated GPUs", "1 job without a GPU", "1 G2 as mesh"] {
        assert!(table.contains(part), "{table}");
    }
    let filled =
        simulate(nodes, "name,num_gpu,gpu_milli\na,4,1000\nb,8,1000\nc,2,1000\n", "--format json")
            .json();
    assert_eq!(filled["results"][0]["utilisation"], json!(0.75));
    assert_eq!(filled["results"][0]["not_placed"], json!(1));
}

#[test]
fn fractions_share_a_gpu_and_cores_run_out() {
    let nodes = "gpus,cpus\n2,8\n";
    // The third job finds a GPU, but no cores.
    let jobs = "gpus,cpus,host_memory_mib\n0.5,2,9\n0,5,9\n1,2,9\n0.25,1,9\n";
    let report = simulate(nodes, jobs, "--format json").json();
    assert_eq!(column(&report, "utilisation"), json!(vec![0.375; 8]));
    assert_eq!(column(&report, "not_placed"), json!(vec![1; 8]));
    assert!(report["notes"].to_string().contains("`host_memory_mib` is ignored"));

    let report = simulate("gpus\n8\n", "gpus\n0.5\n", "--fill --demand 1.5 --seed 3 --format json");
    let report = report.json();
    assert_eq!(report["jobs"], 24);
    assert_eq!(column(&report, "utilisation"), json!(vec![1.0; 8]));
    simulate(nodes, jobs, "--seed 3").failed(2, "drop --seed");
}

#[test]
fn a_preempted_job_starts_over() {
    let queues = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &queues,
        "grace_seconds: 30\nqueues: [{name: owner, guaranteed: 100%}, {name: guest}]",
    )
    .unwrap();
    let jobs = "submit,duration,gpus,queue\n0,1000,8,guest\n100,100,8,owner\n";
    let arguments =
        format!("--policies tightknit --format json --queues {}", queues.path().display());
    let report = simulate(PAIRS_NODE, jobs, &arguments).json();
    assert_eq!(column(&report, "preemptions"), json!([1]));
    assert_eq!(column(&report, "makespan_seconds"), json!([1230.0]));
}

#[test]
fn a_seed_fixes_the_load_and_our_rule_halves_the_worse_sets() {
    let results = |seed: u8| {
        run(&mut tightknit(&format!("simulate --synthetic 1500 --seed {seed} --format json")), "")
            .json()
    };
    let report = results(7);
    assert!(report == results(7));
    assert!(report["results"] != results(8)["results"]);
    let worse: Vec<f64> = serde_json::from_value(column(&report, "worse_than_ideal")).unwrap();
    assert!(worse[1..].iter().all(|baseline| 2.0 * worse[0] < *baseline), "{worse:?}");
}

#[test]
fn the_page_has_plots_and_keeps_text_as_text() {
    let page = simulate(
        "gpus,model\n8,<b>x</b>\n",
        "submit,duration,gpus,<i>\n0,10,2,1\n",
        "--format html",
    )
    .succeeded();
    assert_eq!(page.matches("<svg").count(), 6, "{page}");
    assert!(page.contains("&lt;b&gt;x"), "{page}");
    assert!(!page.contains("<b>"), "{page}");
    assert!(!page.contains("<i>"), "{page}");
}

#[test]
fn a_bad_row_is_refused_by_line() {
    let jobs = "submit,duration,gpus\n0,1,1\n";
    for (nodes, row, cause) in [
        (PAIRS_NODE, "\n5,soon,1", "line 4: `duration` is `soon`"),
        (PAIRS_NODE, "5,-1,1", "line 3: `duration` is `-1`"),
        (PAIRS_NODE, "5,1", "line 3: the row has 2 fields"),
        (PAIRS_NODE, "5,1,999", "line 3: `gpus` is 999"),
        (PAIRS_NODE, "01/02/2026,1,1", "line 3: `submit` is `01/02/2026`"),
        (PAIRS_NODE, "\"1,000\",1,1", "can mean thousands or a fraction"),
        ("name,gpus\na,8\na,8\n", "", "line 3: node a is listed twice"),
        ("gpus,count\n8,999999999\n", "", "line 2: the limits are"),
        ("gpus,topology\n8,ring\n", "", "line 2: the topology must be one of"),
        ("name,cpus\na,8\n", "", "needs a column `gpus`"),
        ("name,gpus\na,8\nTotal,8\n", "", "line 3: this looks like a row of totals"),
    ] {
        simulate(nodes, &format!("{jobs}{row}"), "").failed(2, cause);
    }
}

#[test]
fn a_name_that_is_not_utf_8_is_refused_only_with_queues() {
    let folder = tempfile::tempdir().unwrap();
    // Two users whose names differ only in a letter of a Western code page.
    let jobs = b"submit,duration,gpus,user\n0,10,1,j\xF6rg\n0,10,1,j\xFCrg\n";
    std::fs::write(folder.path().join("jobs.csv"), jobs).unwrap();
    std::fs::write(folder.path().join("queues.yaml"), "queues: [{name: default}]").unwrap();

    let mut command = tightknit("simulate --jobs jobs.csv");
    command.current_dir(&folder);
    run(&mut command, "").succeeded();

    command.args(["--queues", "queues.yaml"]);
    run(&mut command, "").failed(2, "jobs.csv: line 2: `user` has a byte that is not UTF-8");
}
