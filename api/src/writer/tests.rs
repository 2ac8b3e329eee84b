//! The writer on a store that can be made to fail or hang.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;
use tightknit_scheduler::cluster::{
    AllocationId, AllocationSpec, NodeAdmission, NodeName, NodeSettings, Queues, Report,
};
use tightknit_topology::{Domains, Topology};

use super::worker::MAX_BATCH_TIME;
use super::*;
use crate::ledger::AllocationKeys;
use crate::store::{Change, Entries, Lead, Redb};

const FAILS_BEFORE_WRITING: u8 = 1;
const FAILS_AFTER_WRITING: u8 = 2;
const HANGS: u8 = 3;
/// Long enough to be a pause, if it is the store that takes this long.
const STALL: Duration = Duration::from_millis(1500);

/// What a test shares with its store.
#[derive(Default)]
struct Controls {
    /// What goes wrong with the next write.
    fault: AtomicU8,
    commits: AtomicUsize,
}

struct Faulty {
    inner: Redb,
    controls: Arc<Controls>,
}

impl Store for Faulty {
    fn load(&mut self) -> Result<Entries, StoreError> {
        self.inner.load()
    }

    fn snapshot(&mut self) -> Result<Box<dyn Snapshot>, StoreError> {
        self.inner.snapshot()
    }

    fn lead(&self) -> tokio::sync::watch::Receiver<Lead> {
        self.inner.lead()
    }

    fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError> {
        self.controls.commits.fetch_add(1, SeqCst);
        let fault = if batch.is_empty() { 0 } else { self.controls.fault.swap(0, SeqCst) };
        if fault == HANGS {
            std::thread::sleep(STALL);
        }
        if fault != FAILS_BEFORE_WRITING {
            self.inner.commit(batch)?;
        }
        match fault {
            0 | HANGS => Ok(()),
            _ => Err(StoreError::Damaged("by the test".into())),
        }
    }
}

fn start(controls: &Arc<Controls>) -> (Writer, WriterThread) {
    let store = Faulty { inner: Redb::open(None).unwrap(), controls: Arc::clone(controls) };
    let config = Config::new(([127, 0, 0, 1], 0).into(), crate::Storage::Memory);
    Writer::start(Box::new(store), &config, Arc::new(Metrics::new())).unwrap()
}

fn register(name: &str) -> Command {
    Command::Register(NodeName::new(name).unwrap(), Arc::new(Topology::simulated_mesh()))
}

/// Makes node `a`, and on it an allocation with a lease of an hour.
async fn lease(writer: &Writer) -> AllocationId {
    writer.execute(register("a")).await.unwrap();
    let mut spec = AllocationSpec::new(1);
    spec.ttl_seconds = Some(3600);
    let keys = AllocationKeys { secret: String::new(), idempotency_key: None };
    writer.call(|ledger| ledger.allocate(spec, keys)).await.unwrap()
}

/// The soonest deadline, and how much is left until then.
async fn deadline(writer: &Writer) -> (Duration, Duration) {
    let read = |ledger: &mut Ledger| {
        let deadline = ledger.cluster.poll_deadline().unwrap();
        Ok((deadline, deadline - ledger.now))
    };
    writer.call(read).await.unwrap()
}

#[tokio::test]
async fn a_renewal_that_was_sent_in_time_counts_however_long_it_waits() {
    let (writer, _thread) = start(&Arc::default());

    let (queued, renewal_is_queued) = mpsc::channel();
    let grant_and_stall = writer.call(move |ledger| {
        renewal_is_queued.recv().unwrap();
        ledger.execute(Command::Register(
            NodeName::new("a")?,
            Arc::new(Topology::simulated_mesh()),
        ))?;
        let mut spec = AllocationSpec::new(1);
        spec.ttl_seconds = Some(2);
        let keys = AllocationKeys { secret: String::new(), idempotency_key: None };
        ledger.allocate(spec, keys)?;
        std::thread::sleep(Duration::from_millis(2100));
        Ok(())
    });
    let renew = writer.call(move |ledger| {
        let id = ledger.cluster.live_from(0).next().unwrap().id.clone();
        Ok(ledger.execute(Command::Renew(id))?)
    });
    let (granted, renewed, _) =
        tokio::join!(biased; grant_and_stall, renew, async { queued.send(()) });
    granted.and(renewed).unwrap();
}

#[tokio::test]
async fn a_failed_commit_is_not_acknowledged_and_the_store_decides_what_happened() {
    let controls = Arc::default();
    let (writer, _thread) = start(&controls);
    for (name, mode, stored) in [
        ("a", FAILS_BEFORE_WRITING, false),
        ("b", 0, true),
        ("c", FAILS_AFTER_WRITING, true),
        ("d", 0, true),
    ] {
        let name = NodeName::new(name).unwrap();
        let register = Command::Register(name.clone(), Arc::new(Topology::simulated_mesh()));
        controls.fault.store(mode, SeqCst);
        assert_eq!(writer.call(|ledger| Ok(ledger.execute(register)?)).await.is_ok(), mode == 0);
        assert_eq!(
            writer.call(move |ledger| Ok(ledger.cluster.has_node(&name))).await.unwrap(),
            stored
        );
    }
}

#[tokio::test]
async fn the_writers_own_work_moves_no_lease_and_no_notice() {
    let (writer, _thread) = start(&Arc::default());
    let id = lease(&writer).await;
    let admission = NodeAdmission::Draining(7200);
    let settings = NodeSettings { admission, ..NodeSettings::default() };
    writer.execute(Command::Configure(NodeName::new("a").unwrap(), settings)).await.unwrap();
    let read = move |ledger: &mut Ledger| {
        Ok((ledger.cluster.poll_deadline(), ledger.allocation(&id)?.notice.clone().unwrap()))
    };

    let before = writer.call(read.clone()).await.unwrap();
    let work = |_: &mut Ledger| {
        std::thread::sleep(2 * STALL);
        Ok(())
    };
    writer.call(work).await.unwrap();
    assert_eq!(writer.call(read).await.unwrap(), before);
}

#[tokio::test]
async fn a_store_that_hangs_moves_a_lease_on_and_does_not_restart_it() {
    let controls = Arc::default();
    let (writer, _thread) = start(&controls);
    lease(&writer).await;
    tokio::time::sleep(STALL).await;
    let (end_before, left_before) = deadline(&writer).await;

    controls.fault.store(HANGS, SeqCst);
    writer.execute(register("b")).await.unwrap();
    let (end, left) = deadline(&writer).await;
    assert!(end >= end_before + Duration::from_secs(1));
    assert!(left <= left_before);
}

#[tokio::test]
async fn leases_and_agents_keep_what_was_left_through_a_failed_commit() {
    let controls = Arc::default();
    let (writer, _thread) = start(&controls);
    lease(&writer).await;
    // The soonest deadline is first the lease's, and then the agent's.
    for soonest in [None, Some(Command::Report(NodeName::new("a").unwrap(), Report::default()))] {
        if let Some(report) = soonest {
            writer.execute(report).await.unwrap();
        }
        tokio::time::sleep(STALL).await;
        let (end_before, left_before) = deadline(&writer).await;

        controls.fault.store(FAILS_BEFORE_WRITING, SeqCst);
        writer.execute(register("b")).await.unwrap_err();
        let (end, left) = deadline(&writer).await;
        assert!(end > end_before);
        assert!(left <= left_before);
    }
}

#[tokio::test]
async fn a_batch_ends_when_its_time_is_up() {
    let controls: Arc<Controls> = Arc::default();
    let (writer, _thread) = start(&controls);
    let slow_calls = (0..5).map(|_| {
        let controls = Arc::clone(&controls);
        writer.call(move |_| {
            std::thread::sleep(MAX_BATCH_TIME);
            Ok(controls.commits.load(SeqCst))
        })
    });
    let commits_seen = Vec::from_iter(join_all(slow_calls).await.into_iter().map(Result::unwrap));
    assert!(commits_seen.is_sorted_by(|earlier, later| earlier < later), "{commits_seen:?}");
}

#[tokio::test]
async fn a_scan_visits_each_node_once_and_lets_other_calls_in() {
    let (writer, _thread) = start(&Arc::default());
    for name in ["a", "b", "c", "d"] {
        writer.execute(register(name)).await.unwrap();
    }
    let first = NodeName::new("b").ok();
    let scan = writer.scan_nodes(first, String::new(), |names, node| {
        // This uses up the portion.
        std::thread::sleep(MAX_BATCH_TIME);
        names.push_str(&node.name.to_string());
        ControlFlow::Continue(())
    });
    // The scan is queued first, so it sees this node only if it stops in between.
    let (names, registered) = tokio::join!(biased; scan, writer.execute(register("e")));
    registered.unwrap();
    assert_eq!(names.unwrap(), "bcde");
}

#[tokio::test]
async fn a_snapshot_stays_as_it_was_while_the_writer_goes_on() {
    let (writer, _thread) = start(&Arc::default());
    writer.execute(register("a")).await.unwrap();
    let snapshot = writer.snapshot().await.unwrap();
    writer.execute(register("b")).await.unwrap();
    writer.execute(Command::Remove(NodeName::new("a").unwrap())).await.unwrap();

    let mut keys = Vec::new();
    snapshot.read(&mut |key, _| keys.push(key.to_owned())).unwrap();
    keys.retain(|key| key.starts_with("node/"));
    assert_eq!(keys, ["node/a"]);
}

#[tokio::test]
async fn a_repeated_command_writes_nothing() {
    let (writer, _thread) = start(&Arc::default());
    let id = lease(&writer).await;
    let name = NodeName::new("b").unwrap();
    let settings = NodeSettings { admission: NodeAdmission::Cordoned, ..NodeSettings::default() };
    let queues = Queues::parse(b"queues: [{name: default}, {name: other}]").unwrap();
    let (domains, _warnings) = Domains::parse(b"SwitchName=rack Nodes=a,b").unwrap();

    for (command, is_stored) in [
        (register("b"), true),
        (Command::Configure(name.clone(), settings), true),
        (Command::Report(name.clone(), Report::default()), true),
        (Command::Confirm(name), false),
        (Command::SetQueues(Arc::new(queues)), true),
        (Command::SetDomains(Some(Arc::new(domains))), true),
        (Command::Renew(id.clone()), false),
        (Command::Release(id), true),
    ] {
        let case = format!("{command:?}");
        let run_twice = move |ledger: &mut Ledger| {
            ledger.execute(command.clone())?;
            let first_writes = !ledger.take_changes().is_empty();
            ledger.execute(command)?;
            Ok([first_writes, !ledger.take_changes().is_empty()])
        };
        assert_eq!(writer.call(run_twice).await.unwrap(), [is_stored, false], "{case}");
    }
}
