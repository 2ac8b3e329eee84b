//! The tests that a measurement leaves behind.

use tightknit_client::shared::Capabilities;
use tightknit_scheduler::cluster::{Agent, AllocationSpec, Cluster, Command, Report};
use tightknit_scheduler::jobs::JobId;
use tightknit_scheduler::measure::Kind;
use tightknit_topology::Topology;

use super::test_job::TestJob;
use super::*;
use crate::ledger::AllocationKeys;
use crate::metrics::Metrics;
use crate::store::{Redb, Store, load_state};
use crate::{Config, Server, Storage};

const SETTINGS: TestSettings = TestSettings { queue: None, timeout_seconds: None };

/// Adds a node with an agent, and starts a test on it.
fn start_test(ledger: &mut Ledger, node: usize) -> JobId {
    let name = NodeName::new(&format!("n{node}")).unwrap();
    let topology = Topology::simulated_mesh();
    let mut test = TestJob::new(vec![name.clone()], Kind::of(&topology));
    ledger.execute(Command::Register(name.clone(), Arc::new(topology))).unwrap();
    let agent = Agent {
        instance: "first".into(),
        launch_address: Some("127.0.0.1".into()),
        capabilities: Some(Capabilities::current().into_names()),
        no_limits: None,
    };
    ledger.take_report(name, Report { agent, ..Report::default() }, Vec::new()).unwrap();
    test.start(ledger, &SETTINGS, false);
    assert!(!is_cancelled(ledger, test.job.unwrap()));
    test.job.unwrap()
}

fn is_cancelled(ledger: &Ledger, job: JobId) -> bool {
    ledger.job(job).unwrap().submission.cancellation.is_some()
}

#[test]
fn a_restart_stops_the_tests_and_a_request_waits_for_their_gpus() {
    let recover = |store: &mut Redb| {
        let stored = load_state(store).unwrap();
        let metrics = Arc::new(Metrics::new());
        Ledger::recover(stored, Cluster::default(), 0, metrics, Duration::ZERO).unwrap()
    };
    let mut store = Redb::open(None).unwrap();
    let mut ledger = recover(&mut store);
    let job = start_test(&mut ledger, 0);
    store.commit(&ledger.take_changes()).unwrap();

    let mut ledger = recover(&mut store);
    ledger.resume(None);
    assert!(is_cancelled(&ledger, job));
    let keys = AllocationKeys { secret: String::new(), idempotency_key: None };
    assert!(ledger.allocate(AllocationSpec::new(1), keys).unwrap_err().is_making_way());
}

#[tokio::test]
async fn a_measurement_that_ends_early_stops_all_tests() {
    let config = Config::new(([127, 0, 0, 1], 0).into(), Storage::Memory);
    let server = Server::start(config).await.unwrap();
    let writer = server.writer();
    let start = |ledger: &mut Ledger| {
        Ok(Vec::from_iter((0..=STOPS_PER_CALL).map(|node| start_test(ledger, node))))
    };
    let jobs = writer.call(start).await.unwrap();

    // This measurement knows none of the jobs, like one whose call of the writer has failed.
    let run = Arc::new(Run::default());
    run.cancel();
    let roster = Roster::new(roster::SeenNodes::new(), &BTreeSet::new()).unwrap();
    Measurer::new(writer.clone(), None).carry_out(run, roster, SETTINGS).await;
    let check = move |ledger: &mut Ledger| Ok(jobs.iter().all(|&job| is_cancelled(ledger, job)));
    assert!(writer.call(check).await.unwrap());
}
