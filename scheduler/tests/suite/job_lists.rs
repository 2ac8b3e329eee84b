//! Lists of jobs and nodes as sites and the public traces write them. The rows are our own.

use tightknit_scheduler::cluster::{AllocationSpec, Queues};
use tightknit_scheduler::simulation::{Fleet, Jobs, Machines, Outcome, Rule, Simulation};

const TWO_NODES: &str = "gpus,count\n8,2\n";
const TWO_MODELS: &str = "gpus,model\n8,NVIDIA H100 80GB HBM3\n8,Tesla T4\n";
const DAY: &str = "2026-03-02T08:00:00";

struct Replayed {
    specs: Vec<AllocationSpec>,
    notes: String,
    outcome: Outcome,
}

impl Replayed {
    /// Each job's containers, and the GPUs of each.
    fn shapes(&self) -> Vec<(usize, usize)> {
        self.specs.iter().map(|spec| (spec.containers, spec.gpus)).collect()
    }

    fn assert_notes(&self, words: &str) {
        assert!(self.notes.contains(words), "wanted {words:?} in {:?}", self.notes);
    }
}

fn fleet(nodes: &str) -> Fleet {
    Fleet::parse(nodes.as_bytes(), &Machines::default()).unwrap()
}

fn replay(nodes: &str, list: &str) -> Replayed {
    let fleet = fleet(nodes);
    let mut jobs = Jobs::parse(list.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{list}"));
    jobs.fit_to(&fleet);
    let outcome = Simulation::new(&fleet, &jobs).run(Rule::Tightknit, |_| {});
    let specs = jobs.specs_mut().map(|spec| spec.clone()).collect();
    Replayed { specs, notes: jobs.notes().join("\n"), outcome }
}

/// The output of `sacct` for jobs of an hour that come at once, with these cells under `columns`.
fn sacct(columns: &str, rows: &[&str]) -> String {
    let mut text = format!("JobID|Submit|Elapsed|{columns}\n");
    for (id, cells) in rows.iter().enumerate() {
        text += &format!("{id}|{DAY}|01:00:00|{cells}\n");
    }
    text
}

#[test]
fn a_columns_name_says_whether_it_counts_a_job_or_a_container() {
    for (columns, cells, shape, note) in [
        ("gpus,containers", "4,2", (2, 4), ""),
        ("gpus,nodes", "4,2", (2, 4), "`gpus` is read as each node's"),
        ("gpus_per_node,nodes", "4,2", (2, 4), ""),
        ("num_gpu,num_inst", "4,2", (2, 4), ""),
        ("num_gpus,nodes", "4,2", (2, 2), "`num_gpus` is read as a job's total"),
        ("total_gpus,containers", "4,2", (2, 2), ""),
        ("total_gpus,nodes", "5,2", (2, 3), "uneven"),
        ("num_gpu", "16", (2, 8), "spread over the fewest nodes: 1 job"),
        ("num_gpu", "9", (2, 5), "1 rounded up"),
        ("num_gpu", "8", (1, 8), ""),
    ] {
        let replayed = replay(TWO_NODES, &format!("submit,duration,{columns}\n0,60,{cells}\n"));
        assert_eq!(replayed.shapes(), [shape], "{columns}");
        assert_eq!(replayed.outcome.placed, 1);
        assert_eq!(replayed.notes.is_empty(), note.is_empty(), "{columns}: {}", replayed.notes);
        replayed.assert_notes(note);
    }
    let large = replay("gpus,count\n4,64\n", "submit_time,duration,num_gpu\n0,60,256\n");
    assert_eq!(large.shapes(), [(64, 4)]);
}

#[test]
fn the_columns_of_helios_and_acme_are_read() {
    let helios = replay(
        TWO_NODES,
        "job_id,user,vc,gpu_num,node_num,state,submit_time,start_time,end_time,duration,queue\n\
         1,user-a,vc-a,16,2,COMPLETED,2026-03-02 08:00:00,2026-03-02 08:00:05,\
         2026-03-02 08:10:05,600,5\n\
         2,user-b,vc-b,1,1,FAILED,2026-03-02 08:01:00,2026-03-02 08:10:05,\
         2026-03-02 08:10:35,30,545\n",
    );
    assert_eq!(helios.shapes(), [(2, 8), (1, 1)]);
    assert_eq!(helios.specs[1].queue_name(), "vc-b");
    assert_eq!(helios.outcome.wait_seconds.max, 540.0);

    let acme = replay(
        TWO_NODES,
        "job_id,user,node_num,gpu_num,state,submit_time,duration,queue,gpu_time\n\
         a,user-a,2,16,FAILED,2026-03-02 16:00:00+08:00,100,12.0,1600.0\n\
         b,user-a,1,8,CANCELLED,2026-03-02 08:00:10+00:00,,,\n\
         c,user-a,1,8,COMPLETED,2026-03-02 08:00:40+00:00,10,0.0,80.0\n",
    );
    assert_eq!(acme.specs[0].queue, None);
    assert_eq!(acme.outcome.wait_seconds.max, 60.0);
    acme.assert_notes("left out: 1 job without a start or an end");
    acme.assert_notes("not used: state, queue, gpu_time");
}

#[test]
fn the_columns_of_alibabas_other_traces_are_read() {
    let of_2020 = replay(
        "machine,gpu_type,cap_gpu\nm0,V100,8\nm1,T4,2\n",
        "job_name,inst_num,status,start_time,end_time,plan_gpu,gpu_type\n\
         a,2.0,Terminated,10.0,70.0,400.0,V100\n\
         b,1.0,Terminated,10.0,40.0,100.0,MISC\n\
         c,1.0,Running,20.0,,100.0,T4\n\
         d,1.0,Terminated,20.0,30.0,,\n",
    );
    assert_eq!(of_2020.shapes(), [(2, 4), (1, 1)]);
    assert_eq!(of_2020.outcome.makespan_seconds, 60.0);
    of_2020.assert_notes("no node's `model` is MISC");

    let of_2025 = replay(
        TWO_NODES,
        "instance_sn,gpu_request,creation_time,scheduled_time,deletion_time\n\
         i0,8,,,\n\
         i1,8,NaN,NaN,100.0\n\
         i2,8,100.0,100.0,200.0\n",
    );
    assert_eq!(of_2025.outcome.makespan_seconds, 200.0);
    assert_eq!(of_2025.outcome.utilisation, 1.0);
    of_2025.assert_notes("run to the end of the trace: 1 job");
}

#[test]
fn a_job_of_sacct_keeps_the_model_that_it_ran_on() {
    let twice = |gpu_type: &str| {
        let tres = format!("gres/gpu:{gpu_type}=8,gres/gpu=8,node=1");
        replay(TWO_MODELS, &sacct("AllocTRES", &[&tres, &tres]))
    };
    for gpu_type in ["h100", "nvidia_h100_80gb_hbm3", "h100-sxm"] {
        assert_eq!(twice(gpu_type).outcome.wait_seconds.max, 3600.0, "{gpu_type}");
    }
    let unknown = twice("l40s");
    assert_eq!(unknown.outcome.wait_seconds.max, 0.0);
    unknown.assert_notes("no node's `model` is l40s, so any model will do, for 2 jobs");

    let odd = sacct("AllocTRES", &["gres/gpu:h100=1,gres/gpu:t4=1", "cpu=1,gres/shard=2"]);
    let odd = replay(TWO_MODELS, &odd);
    odd.assert_notes("1 job that had several");
    odd.assert_notes("1 job with shards or MPS");
}

#[test]
fn a_mig_instance_of_sacct_is_a_slice() {
    let on_one_gpu = |profile: &str, jobs: usize| {
        let tres = format!("gres/gpu:{profile}=1,gres/gpu=1,node=1");
        replay("gpus\n1\n", &sacct("AllocTRES", &vec![tres.as_str(); jobs]))
    };
    for (profile, in_one_gpu) in
        [("1g.10gb", 7), ("a100_3g.40gb", 2), ("1g.6gb", 4), ("7g.80gb", 1)]
    {
        assert_eq!(on_one_gpu(profile, in_one_gpu).outcome.makespan_seconds, 3600.0, "{profile}");
        assert_eq!(on_one_gpu(profile, in_one_gpu + 1).outcome.makespan_seconds, 7200.0);
    }
    on_one_gpu("1g.10gb", 2).assert_notes("taken as slices of a GPU, for 2 jobs");
}

#[test]
fn the_gres_of_older_sacct_is_read() {
    for (columns, cells, shape) in [
        ("AllocGRES|AllocTRES", "gpu:2|cpu=8,node=1", (1, 2)),
        ("AllocGRES|AllocTRES", "gpu:t4:8|cpu=8,node=2", (2, 4)),
        ("NNodes|AllocGRES", "1|7696487:3", (1, 3)),
        ("NNodes|AllocGRES", "1|mic:1,gpu:2(IDX:0-1)", (1, 2)),
        ("NNodes|ReqGRES", "2|gpu:4", (2, 4)),
        ("NNodes|ReqGRES", "2|PER_NODE:gpu:t4", (2, 1)),
        ("NNodes|ReqGRES", "2|PER_JOB:gpu:4", (2, 2)),
    ] {
        assert_eq!(replay(TWO_MODELS, &sacct(columns, &[cells])).shapes(), [shape], "{cells}");
    }
}

#[test]
fn a_missing_column_and_a_spreadsheets_error_are_named() {
    for (list, message) in [
        (sacct("State", &["COMPLETED"]), "line 1: `AllocTRES` is missing"),
        (format!("JobID|Submit|AllocTRES\n1|{DAY}|gres/gpu=1"), "`Elapsed` is missing"),
        ("JobID|Elapsed|AllocTRES\n1|00:10|gres/gpu=1".into(), "`Submit` is missing"),
        (sacct("AllocTRES", &["cpu=4"]), "AccountingStorageTRES"),
        ("submit,duration,cards\n0,1,1".into(), "line 1: the column of GPUs is missing"),
        (r#"[{"jobid": "a", "attempts": []}]"#.into(), "JSON is not read"),
        ("submit,duration,gpus\n#N/A,5,1\n1,5,1".into(), "line 2: `submit` is `#N/A`"),
        ("submit,duration,gpus\n0,5,1\n#REF!,5,1".into(), "line 3: `submit` is `#REF!`"),
        ("submit,duration,gpus\n#####,5,1\n1,5,1".into(), "line 2: `submit` is `#####`"),
        ("gpus,model\n1,#WERT!".into(), "line 2: `model` is `#WERT!`"),
        ("submit,end,gpus\n0,,1".into(), "line 2: `end` is empty"),
    ] {
        let error = Jobs::parse(list.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "wanted {message:?}, got {error:?}");
    }
}

#[test]
fn a_comment_that_could_be_a_row_gets_a_note() {
    let list = "name,submit,duration,gpus\n# a remark\n#17,0,5,1\n#N/A,0,5,1\nb,0,5,1\n";
    let replayed = replay(TWO_NODES, list);
    assert_eq!(replayed.specs.len(), 2);
    replayed.assert_notes("1 row with `#` in front, from line 3 on");
}

#[test]
fn a_models_words_may_stand_in_any_order() {
    for (model, shape) in [
        ("NVIDIA A100 80GB PCIe", "pairs"),
        ("A100-PCIE-40GB", "pairs"),
        ("NVIDIA H800 PCIe", "pairs"),
        ("Tesla P100-16GB-SXM2", "mesh"),
        ("Tesla V100-PCIE-16GB", "pcie"),
        ("NVIDIA A100-SXM4-80GB", "switch"),
    ] {
        let fleet = fleet(&format!("gpus,model\n8,{model}\n"));
        assert!(fleet.notes()[0].ends_with(&format!("as {shape}")), "{:?}", fleet.notes());
    }
}

#[test]
fn a_large_job_is_not_starved_while_another_model_has_the_first_reservation() {
    let mut list = String::from(
        "submit,duration,gpus,model\n0,90000,1,H100\n1,10,8,H100\n2,500,1,T4\n3,10,8,T4\n",
    );
    for submit in (300..6000).step_by(300) {
        list += &format!("{submit},500,1,T4\n");
    }
    let waits = replay(TWO_MODELS, &list).outcome.wait_seconds_by_gpus[&8];
    let wait_of_t4_job = 2.0 * waits.mean - waits.max;
    assert_eq!(wait_of_t4_job, 499.0);
}

#[test]
fn a_quoted_number_in_a_file_of_queues_is_a_number() {
    let queues = Queues::parse(b"grace_seconds: \"45\"\nqueues: [{name: default}]").unwrap();
    assert_eq!(queues.grace_seconds(), Some(45));
}
