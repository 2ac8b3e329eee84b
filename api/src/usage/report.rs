//! Answers a query for usage. The writer only hands over shared lists of spans, a portion at a
//! time, and another thread adds them up.

use std::collections::{BTreeMap, BTreeSet};

use tightknit_client::{Usage, UsageGrouping, UsagePage, UsagePoint, UsageQuery, UsageStep};

use super::book::UsageBook;
use super::history::Spans;
use super::{DAY_MS, HOUR_MS, KEPT_MS};
use crate::problem::Problem;
use crate::store::{AccountKey, AccountNumber, Amounts, Span};
use crate::writer::{Portion, Progress};

const DEFAULT_PERIOD_MS: u64 = 30 * DAY_MS;
const MAX_STEPS: u64 = 1000;
/// A page ends early once its series have this many points.
const MAX_PAGE_POINTS: usize = 50_000;

/// The time that a report covers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Period {
    since_ms: u64,
    until_ms: u64,
    step_ms: Option<u64>,
}

impl Period {
    /// The part of a query's period that lies in the past, and is still kept.
    pub fn of(query: &UsageQuery, now_ms: u64) -> Result<Self, Problem> {
        if query.since_ms.zip(query.until_ms).is_some_and(|(since, until)| since > until) {
            return Err(Problem::invalid("the period ends before it starts; swap its two times"));
        }
        let oldest_ms = now_ms.saturating_sub(KEPT_MS);
        let until_ms = query.until_ms.unwrap_or(now_ms).clamp(oldest_ms, now_ms);
        let since_ms = query.since_ms.unwrap_or(until_ms.saturating_sub(DEFAULT_PERIOD_MS));
        let step_ms = query.step.map(|step| if step == UsageStep::Hour { HOUR_MS } else { DAY_MS });
        let period = Self { since_ms: since_ms.clamp(oldest_ms, until_ms), until_ms, step_ms };
        let steps = period.step_count() as u64;
        if steps > MAX_STEPS {
            return Err(Problem::invalid(format!(
                "the period has {steps} steps, and the limit is {MAX_STEPS}; shorten it, or step \
                 by `day`"
            )));
        }
        Ok(period)
    }

    fn step_count(self) -> usize {
        let Some(step_ms) = self.step_ms else { return 0 };
        (self.until_ms.div_ceil(step_ms) - self.since_ms / step_ms) as usize
    }
}

/// A page of usage while it is being read.
pub(crate) struct Report {
    period: Period,
    by: UsageGrouping,
    user: Option<String>,
    /// The queues that count; `None` for all.
    queues: Option<BTreeSet<String>>,
    /// The name at which the page starts.
    first_name: String,
    next_account: AccountNumber,
    /// The accounts that count, by the name of their item.
    accounts: BTreeMap<String, Vec<AccountSpans>>,
}

struct AccountSpans {
    simulated: bool,
    lists: Vec<Spans>,
}

impl Report {
    /// `queues` stands for the query's `queue`.
    pub fn new(query: UsageQuery, period: Period, queues: Option<BTreeSet<String>>) -> Self {
        Self {
            period,
            by: query.by.unwrap_or_default(),
            user: query.user,
            queues,
            first_name: query.cursor.unwrap_or_default(),
            next_account: 0,
            accounts: BTreeMap::new(),
        }
    }

    /// Takes the spans of as many accounts as the portion has time for.
    pub fn read_portion(&mut self, book: &UsageBook, portion: &mut Portion) -> Progress {
        let Period { since_ms, until_ms, .. } = self.period;
        for (&number, account) in book.accounts.range(self.next_account..) {
            if portion.is_over() {
                self.next_account = number;
                return Progress::Unfinished;
            }
            let Some(name) = self.item_of(&account.key) else { continue };
            let lists = account.history.spans_since(since_ms, account.rate, until_ms);
            let spans = AccountSpans { simulated: account.key.simulated, lists };
            self.accounts.entry(name.into()).or_default().push(spans);
        }
        Progress::Finished
    }

    /// The name of the item that an account counts for; `None` if this page leaves it out.
    fn item_of<'a>(&self, key: &'a AccountKey) -> Option<&'a str> {
        let name = match self.by {
            UsageGrouping::Queue => &key.queue,
            UsageGrouping::Model => &key.model,
            _ => &key.user,
        };
        let counts = *name >= self.first_name
            && self.user.as_ref().is_none_or(|user| *user == key.user)
            && self.queues.as_ref().is_none_or(|queues| queues.contains(&key.queue));
        counts.then_some(name)
    }

    /// Adds up the first `limit` items that used anything.
    pub fn into_page(self, limit: usize) -> UsagePage {
        let mut page = UsagePage::default();
        page.since_ms = self.period.since_ms;
        page.until_ms = self.period.until_ms;
        let mut points = 0;
        for (name, accounts) in self.accounts {
            let mut sums = Sums::new(self.period);
            for account in accounts {
                for span in account.lists.iter().flat_map(|spans| spans.iter()) {
                    sums.add(span, account.simulated);
                }
            }
            if sums.total.all.is_zero() {
                continue;
            }
            if page.items.len() == limit || points >= MAX_PAGE_POINTS {
                page.next = Some(name);
                break;
            }
            points += sums.steps.len();
            page.items.push(sums.into_item(name));
        }
        page
    }
}

/// What one item has used in the whole period, and in each step of it.
struct Sums {
    period: Period,
    total: Sum,
    steps: Vec<Sum>,
}

#[derive(Clone, Copy, Default)]
struct Sum {
    all: Amounts,
    simulated: Amounts,
}

impl Sums {
    fn new(period: Period) -> Self {
        Self { period, total: Sum::default(), steps: vec![Sum::default(); period.step_count()] }
    }

    fn add(&mut self, span: &Span, simulated: bool) {
        let from_ms = span.from_ms.max(self.period.since_ms);
        let until_ms = span.until_ms.min(self.period.until_ms);
        if from_ms >= until_ms {
            return;
        }
        self.total.add(span.used_between(from_ms, until_ms), simulated);

        let Some(step_ms) = self.period.step_ms else { return };
        let first_step = self.period.since_ms / step_ms;
        for step in from_ms / step_ms..until_ms.div_ceil(step_ms) {
            let start_ms = step * step_ms;
            let used = span.used_between(from_ms.max(start_ms), until_ms.min(start_ms + step_ms));
            self.steps[(step - first_step) as usize].add(used, simulated);
        }
    }

    fn into_item(self, name: String) -> Usage {
        let total = self.total.to_point(self.period.since_ms);
        let mut item = Usage::default();
        item.name = name;
        item.gpu_seconds = total.gpu_seconds;
        item.simulated_gpu_seconds = total.simulated_gpu_seconds;
        item.cpu_seconds = total.cpu_seconds;
        item.host_memory_mib_seconds = total.host_memory_mib_seconds;
        if let Some(step_ms) = self.period.step_ms {
            for (step, sum) in (self.period.since_ms / step_ms..).zip(self.steps) {
                item.series.push(sum.to_point(step * step_ms));
            }
        }
        item
    }
}

impl Sum {
    fn add(&mut self, used: Amounts, simulated: bool) {
        self.all += used;
        if simulated {
            self.simulated += used;
        }
    }

    fn to_point(self, from_ms: u64) -> UsagePoint {
        let seconds = |milliseconds: f64| milliseconds.round() / 1000.0;
        let mut point = UsagePoint::default();
        point.from_ms = from_ms;
        point.gpu_seconds = seconds(self.all.milli_gpus / 1000.0);
        point.simulated_gpu_seconds = seconds(self.simulated.milli_gpus / 1000.0);
        point.cpu_seconds = seconds(self.all.millicores / 1000.0);
        point.host_memory_mib_seconds = seconds(self.all.memory_mib);
        point
    }
}
