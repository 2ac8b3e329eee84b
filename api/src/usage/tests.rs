//! Runs a ledger on a store in memory, with a clock that the test sets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tightknit_client::{UsageGrouping, UsagePage, UsageQuery, UsageStep};
use tightknit_scheduler::GpuSet;
use tightknit_scheduler::cluster::{
    self, AllocationId, AllocationSpec, Cluster, Command, ExternalGang, Member, NodeCapacity,
    NodeName, Owner,
};
use tightknit_topology::Topology;

use super::book::{MAX_NAMED_ACCOUNTS, OTHERS};
use super::charges::{Charge, Payer};
use super::history::HOURLY_MS;
use super::*;
use crate::ledger::{AllocationKeys, Ledger};
use crate::metrics::Metrics;
use crate::store::{AccountKey, Amounts, Change, Redb, Store, load_state};
use crate::writer::{Portion, Progress};

const START_MS: u64 = 20_000 * DAY_MS;
const SECOND_MS: u64 = 1000;

struct Service {
    store: Redb,
    ledger: Ledger,
}

fn node() -> NodeName {
    NodeName::new("a").unwrap()
}

fn recover(store: &mut Redb, now: Duration) -> Ledger {
    let stored = load_state(store).unwrap();
    Ledger::recover(stored, Cluster::default(), 0, Arc::new(Metrics::new()), now).unwrap()
}

fn read_page(book: &UsageBook, query: UsageQuery, now_ms: u64) -> UsagePage {
    let period = Period::of(&query, now_ms).unwrap();
    let limit = query.limit.unwrap_or(usize::MAX);
    let mut report = Report::new(query, period, None);
    let shortest = || Portion::lasting(Duration::ZERO);
    while report.read_portion(book, &mut shortest()) == Progress::Unfinished {}
    report.into_page(limit)
}

impl Service {
    /// A service with one node of eight GPUs.
    fn new() -> Self {
        let mut store = Redb::open(None).unwrap();
        let ledger = recover(&mut store, Duration::from_millis(START_MS));
        let mut service = Self { store, ledger };
        service.register("V100");
        service
    }

    fn register(&mut self, model: &str) {
        let topology = Topology::simulated_mesh().with_model(Some(model)).unwrap();
        self.ledger.execute(Command::Register(node(), Arc::new(topology))).unwrap();
    }

    fn now_ms(&self) -> u64 {
        self.ledger.now.as_millis() as u64
    }

    /// Commits, lets time pass, and returns the records of usage that were written.
    fn pass(&mut self, milliseconds: u64) -> Vec<Change> {
        let mut changes = self.ledger.take_changes();
        self.store.commit(&changes).unwrap();
        self.ledger.now += Duration::from_millis(milliseconds);
        changes.retain(|change| change.key.starts_with("usage-"));
        changes
    }

    fn restart(&mut self) {
        self.pass(0);
        self.ledger = recover(&mut self.store, self.ledger.now);
    }

    fn allocate(&mut self, user: &str, mut spec: AllocationSpec) -> Option<AllocationId> {
        spec.user = Some(user.into());
        let keys = AllocationKeys { secret: String::new(), idempotency_key: None };
        self.ledger.allocate(spec, keys).ok()
    }

    fn release(&mut self, id: AllocationId) {
        self.ledger.execute(Command::Release(id)).unwrap();
    }

    fn report_pods(&mut self, pods: &[(&str, &[usize])]) {
        let mut report = cluster::Report { owner: Owner::Kubelet, ..cluster::Report::default() };
        for &(name, gpus) in pods {
            report.tenants.insert(name.into(), GpuSet::from_indices(gpus.to_vec()).unwrap());
        }
        self.ledger.execute(Command::Report(node(), report)).unwrap();
    }

    fn gpu_seconds(&self, by: UsageGrouping, since: u64, until: u64) -> BTreeMap<String, f64> {
        let mut query = UsageQuery::default();
        query.by = Some(by);
        query.since_ms = Some(since);
        query.until_ms = Some(until);
        let page = read_page(self.ledger.usage(), query, self.now_ms());
        page.items.into_iter().map(|item| (item.name, item.gpu_seconds)).collect()
    }

    #[track_caller]
    fn assert_totals(&self, by: UsageGrouping, expected: &[(&str, f64)]) {
        let expected = expected.iter().map(|&(name, seconds)| (name.to_owned(), seconds));
        assert_eq!(self.gpu_seconds(by, 0, u64::MAX), expected.collect());
    }
}

/// One allocation, as the test itself remembers it.
struct Held {
    user: &'static str,
    gpus: usize,
    from_ms: u64,
    until_ms: u64,
}

#[test]
fn whole_hours_and_old_days_are_exact_through_any_restarts() {
    const USERS: [&str; 3] = ["user-a", "user-b", "user-c"];
    let mut random = fastrand::Rng::with_seed(18);
    let mut service = Service::new();
    let mut all: Vec<Held> = Vec::new();
    let mut live: Vec<(AllocationId, usize)> = Vec::new();
    for _ in 0..600 {
        if live.is_empty() || random.bool() {
            let user = USERS[random.usize(..USERS.len())];
            let gpus = random.usize(1..=3);
            if let Some(id) = service.allocate(user, AllocationSpec::new(gpus)) {
                live.push((id, all.len()));
                all.push(Held { user, gpus, from_ms: service.now_ms(), until_ms: u64::MAX });
            }
        } else {
            let (id, index) = live.swap_remove(random.usize(..live.len()));
            service.release(id);
            all[index].until_ms = service.now_ms();
        }
        let longest_ms = [1, SECOND_MS, HOUR_MS, 3 * HOUR_MS, 10 * DAY_MS][random.usize(..5)];
        service.pass(random.u64(..longest_ms));
        if random.usize(..40) == 0 {
            service.restart();
        }
    }

    let now_ms = service.now_ms();
    assert!(now_ms - START_MS > KEPT_MS, "some usage must have aged out");
    for (reach_ms, grain_ms) in [(HOURLY_MS, HOUR_MS), (KEPT_MS, DAY_MS)] {
        for _ in 0..100 {
            let grains = (now_ms - reach_ms) / grain_ms + 1..now_ms / grain_ms;
            let since = random.u64(grains.clone());
            let until = random.u64(since..=grains.end) * grain_ms;
            let since = since * grain_ms;
            let found = service.gpu_seconds(UsageGrouping::User, since, until);
            for user in USERS {
                let mut expected = 0.0;
                for held in all.iter().filter(|held| held.user == user) {
                    let overlap = held.until_ms.min(until).saturating_sub(held.from_ms.max(since));
                    expected += (held.gpus as u64 * overlap) as f64 / 1000.0;
                }
                let found = found.get(user).copied().unwrap_or(0.0);
                assert!((found - expected).abs() < 0.01, "{user}: {found} and not {expected}");
            }
        }
    }
}

#[test]
fn a_pod_is_counted_once_before_in_and_after_its_gang() {
    let mut service = Service::new();
    service.report_pods(&[("web/plain", &[7])]);
    service.pass(10 * SECOND_MS);

    let mut spec = AllocationSpec::new(2);
    let member = Member { name: "lab/worker".into(), uid: "1".into() };
    let filter = Arc::new([(node(), NodeCapacity::new(1, 1))].into());
    spec.set_external_gang(ExternalGang::new(vec![member], filter));
    let gang = service.allocate("lab", spec).unwrap();
    service.pass(10 * SECOND_MS);
    service.report_pods(&[("web/plain", &[7]), ("lab/worker", &[1, 4])]);
    service.pass(10 * SECOND_MS);
    service.restart();

    // The pod takes ten seconds to end after its gang's release.
    service.release(gang);
    service.pass(10 * SECOND_MS);
    service.restart();
    service.report_pods(&[]);
    service.pass(10 * SECOND_MS);
    service.assert_totals(UsageGrouping::User, &[("lab", 60.0), ("web", 40.0)]);
    service.assert_totals(UsageGrouping::Queue, &[("", 60.0), ("default", 40.0)]);
}

#[test]
fn a_node_that_gets_another_model_is_counted_under_each_in_turn() {
    let mut service = Service::new();
    service.allocate("user-a", AllocationSpec::new(2)).unwrap();
    service.pass(10 * SECOND_MS);
    service.register("A100");
    service.pass(5 * SECOND_MS);
    service.restart();
    service.assert_totals(UsageGrouping::Model, &[("A100", 10.0), ("V100", 20.0)]);
}

#[test]
fn a_grant_writes_no_usage_and_a_release_one_small_record() {
    let mut service = Service::new();
    let mut written = Vec::new();
    for pause_ms in [HOUR_MS; 50].into_iter().chain([1; 50]) {
        let id = service.allocate("user-a", AllocationSpec::new(1)).unwrap();
        let at_grant = service.pass(pause_ms);
        service.release(id);
        written.push((at_grant, service.pass(0)));
    }
    for (at_grant, at_release) in &written[51..] {
        assert!(at_grant.is_empty());
        let [record] = at_release.as_slice() else { panic!("{} records", at_release.len()) };
        assert!(record.value.as_ref().unwrap().len() < 200);
    }
}

fn charge(user: &str, since_ms: u64) -> Vec<Charge> {
    let key = AccountKey { user: user.into(), ..AccountKey::default() };
    let rate = Amounts { milli_gpus: 1000.0, millicores: 96_000.0, memory_mib: 1_000_000.0 };
    vec![Charge { key, rate, since_ms }]
}

#[test]
fn an_account_stays_small_and_goes_once_it_is_unused() {
    let mut book = UsageBook::default();
    let mut stored = BTreeMap::new();
    // Two users, of whom one leaves after ten days, each run a job in every hour of 500 days.
    for hour in 0..500 * 24 {
        let now_ms = START_MS + hour * HOUR_MS;
        let users = if hour < 240 { &["stays", "leaves"][..] } else { &["stays"] };
        for user in users {
            book.replace_charges(Payer::Tenants(node()), charge(user, now_ms), now_ms);
            book.replace_charges(Payer::Tenants(node()), Vec::new(), now_ms + 1_234_567);
        }
        let mut changes = Vec::new();
        book.save(Duration::from_millis(now_ms + HOUR_MS), &mut changes);
        for Change { key, value } in changes {
            match value {
                Some(json) => stored.insert(key, json.len()),
                None => stored.remove(&key),
            };
        }
    }
    assert_eq!(Vec::from_iter(book.accounts.values().map(|account| &account.key.user)), ["stays"]);
    assert!(stored.len() <= 60, "{} records", stored.len());
    assert!(stored.values().sum::<usize>() < 110_000, "{stored:?}");
}

#[test]
fn a_full_book_counts_new_users_as_others() {
    let mut book = UsageBook::default();
    for user in 0..MAX_NAMED_ACCOUNTS + 3 {
        let payer = Payer::Allocation(user.to_string().into());
        book.replace_charges(payer, charge(&format!("user-{user}"), START_MS), START_MS);
    }
    let mut query = UsageQuery::default();
    query.user = Some(OTHERS.into());
    assert_eq!(read_page(&book, query, START_MS + SECOND_MS).items[0].gpu_seconds, 3.0);
    assert_eq!(book.accounts.len(), MAX_NAMED_ACCOUNTS + 1);
}

#[test]
fn a_series_has_every_step_and_pages_follow_the_names() {
    let mut service = Service::new();
    service.pass(HOUR_MS + HOUR_MS / 2);
    for user in ["user-b", "user-a"] {
        service.allocate(user, AllocationSpec::new(2)).unwrap();
    }
    service.pass(HOUR_MS + 3 * HOUR_MS / 4);

    let mut query = UsageQuery::default();
    query.since_ms = Some(START_MS);
    query.step = Some(UsageStep::Hour);
    query.limit = Some(1);
    let first = read_page(service.ledger.usage(), query.clone(), service.now_ms());
    let points = first.items[0].series.iter();
    let hours = points.map(|point| ((point.from_ms - START_MS) / HOUR_MS, point.gpu_seconds));
    assert_eq!(Vec::from_iter(hours), [(0, 0.0), (1, 3600.0), (2, 7200.0), (3, 1800.0)]);

    query.cursor = first.next;
    let second = read_page(service.ledger.usage(), query.clone(), service.now_ms());
    assert_eq!([&first.items[0].name, &second.items[0].name], ["user-a", "user-b"]);
    assert_eq!(second.next, None);

    query.since_ms = Some(0);
    assert!(Period::of(&query, service.now_ms()).unwrap_err().detail.contains("step by `day`"));
}
