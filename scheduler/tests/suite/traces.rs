//! The readers of traces and queues on damaged input, and the simulator on what they accept.

use crate::support::seeded;
use proptest::prelude::*;
use tightknit_scheduler::cluster::Queues;
use tightknit_scheduler::simulation::{Fleet, Jobs, Machines, Rule, Simulation};

const NODES: &str = "name,gpus,model,count,rack,cpus\na,8,V100,2,r0,16\nb,4,T4,1,r1,\n";
const JOBS: [&str; 3] = [
    "submit,duration,gpus,containers,cpus,gpu_memory_mib,mig\n\
     0,60,0.3,4,2,,\n1,9,0,2,7.5,,\n2,9,1,1,,900,\n3,9,1,1,,,1g.5gb\n4,9,8,2,9,,\n",
    "submit,duration,gpus,containers,priority,max_run_seconds,model\n\
     0,60,2,1,0,50,\n5,1:00:00,4,3,-1,,V100\n9,7,8,1,2,10,\n",
    "JobID|Submit|Elapsed|NNodes|AllocTRES|Timelimit\n\
     1|2026-01-31T09:00:00|1-01:00:00|2|cpu=4,mem=1.5G,gres/gpu=6,node=2|UNLIMITED\n",
];
const QUEUES: &str = "queues:\n\
    - {name: a, guaranteed: 40%, maximum: 12, queues: [{name: default, user_limit: 50%}]}\n\
    - name: b\n";
const SPLINTERS: [&str; 14] =
    ["", "0", "9", "-", ":", ",", "\"", "\n", "%", ".", "1e308", "999999999999", "é", "K"];

fn damaged(text: &str, rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..rng.usize(..3) {
        let at = rng.usize(..bytes.len());
        bytes.splice(at..at + rng.usize(..2), rng.choice(SPLINTERS).unwrap().bytes());
    }
    bytes
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn what_is_read_can_be_simulated(seed: u64) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let fleet = Fleet::parse(&damaged(NODES, rng), &Machines::default());
        let jobs = Jobs::parse(&damaged(JOBS[rng.usize(..JOBS.len())], rng));
        if let (Ok(fleet), Ok(jobs)) = (fleet, jobs) {
            let mut simulation = Simulation::new(&fleet, &jobs);
            simulation.queues = Queues::parse(&damaged(QUEUES, rng)).ok().map(Into::into);
            let outcome = simulation.run(*rng.choice(Rule::ALL).unwrap(), |_| {});
            prop_assert_eq!(outcome.placed + outcome.not_placed, jobs.count());
            for share in [outcome.utilisation, outcome.fragmentation, outcome.worse_than_ideal] {
                prop_assert!((0.0..=1.000_001).contains(&share), "{:?}", outcome);
            }
        }
    }
}
