//! The spans of one account.
//!
//! A span either lies within one hour, or is of whole hours at one rate. So the usage between any
//! two whole hours is exact. With age, the spans within each day are merged, and then that holds
//! for whole days. Within a span, usage counts as spread evenly.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{DAY_MS, HOUR_MS, KEPT_MS};
use crate::store::{Amounts, Span};

const WEEK_MS: u64 = 7 * DAY_MS;
/// For how long the hours of a day are kept apart, at least.
pub(super) const HOURLY_MS: u64 = 35 * DAY_MS;

/// Spans, oldest first. A reader shares them, and does not copy them.
pub(super) type Spans = Arc<Vec<Span>>;

pub(super) struct History {
    /// All that was used by this time is in the spans.
    pub as_of_ms: u64,
    /// The last span, which may still grow.
    pub latest: Option<Span>,
    /// The earlier spans, by the week in which they end.
    pub weeks: BTreeMap<u64, Spans>,
    /// The weeks that differ from their records in the store.
    pub unsaved_weeks: BTreeSet<u64>,
    /// The weeks before this one are known to be merged by day.
    first_hourly_week: u64,
}

impl History {
    pub fn new(as_of_ms: u64, latest: Option<Span>) -> Self {
        Self {
            as_of_ms,
            latest,
            weeks: BTreeMap::new(),
            unsaved_weeks: BTreeSet::new(),
            first_hourly_week: 0,
        }
    }

    /// Counts the time up to `now_ms`, all through which the account held `rate`.
    pub fn advance(&mut self, rate: Amounts, now_ms: u64) {
        // A new leader's clock may be behind that of the last one.
        if now_ms <= self.as_of_ms {
            return;
        }
        let start_ms = std::mem::replace(&mut self.as_of_ms, now_ms);
        if rate.is_zero() {
            return;
        }
        let first_hour_ms = start_ms.next_multiple_of(HOUR_MS).min(now_ms);
        let last_hour_ms = (now_ms - now_ms % HOUR_MS).max(first_hour_ms);
        let parts =
            [(start_ms, first_hour_ms), (first_hour_ms, last_hour_ms), (last_hour_ms, now_ms)];
        for (from_ms, until_ms) in parts {
            if from_ms < until_ms {
                self.push(Span::at_rate(rate, from_ms, until_ms));
            }
        }
    }

    fn push(&mut self, span: Span) {
        if let Some(latest) = &mut self.latest
            && latest.merge_within(HOUR_MS, span)
        {
            return;
        }
        if let Some(finished) = self.latest.replace(span) {
            let week = finished.until_ms / WEEK_MS;
            Arc::make_mut(self.weeks.entry(week).or_default()).push(finished);
            self.unsaved_weeks.insert(week);
        }
    }

    /// Drops the weeks that are no longer kept, and merges by day those that have become old.
    pub fn age(&mut self, now_ms: u64) {
        let first_kept_week = now_ms.saturating_sub(KEPT_MS) / WEEK_MS;
        while let Some(oldest) = self.weeks.first_entry()
            && *oldest.key() < first_kept_week
        {
            let (week, _) = oldest.remove_entry();
            self.unsaved_weeks.insert(week);
        }

        let first_hourly_week = now_ms.saturating_sub(HOURLY_MS) / WEEK_MS;
        if first_hourly_week <= self.first_hourly_week {
            return;
        }
        for (&week, spans) in self.weeks.range_mut(self.first_hourly_week..first_hourly_week) {
            let merged = merged_by_day(spans);
            if merged.len() < spans.len() {
                *spans = Arc::new(merged);
                self.unsaved_weeks.insert(week);
            }
        }
        self.first_hourly_week = first_hourly_week;
    }

    /// All spans that may reach past `since_ms`, if the account has held `rate` until `now_ms`.
    pub fn spans_since(&self, since_ms: u64, rate: Amounts, now_ms: u64) -> Vec<Spans> {
        let mut lists = Vec::new();
        for (_, spans) in self.weeks.range(since_ms / WEEK_MS..) {
            lists.push(Arc::clone(spans));
        }
        let mut newest = Vec::from_iter(self.latest);
        if self.as_of_ms < now_ms && !rate.is_zero() {
            newest.push(Span::at_rate(rate, self.as_of_ms, now_ms));
        }
        lists.push(Arc::new(newest));
        lists
    }
}

fn merged_by_day(spans: &[Span]) -> Vec<Span> {
    let mut merged: Vec<Span> = Vec::new();
    for &span in spans {
        let is_merged = merged.last_mut().is_some_and(|last| last.merge_within(DAY_MS, span));
        if !is_merged {
            merged.push(span);
        }
    }
    merged
}

impl Span {
    fn at_rate(rate: Amounts, from_ms: u64, until_ms: u64) -> Self {
        Self { from_ms, until_ms, used: rate.times((until_ms - from_ms) as f64) }
    }

    /// Takes in the `next` span if both lie within one hour or day. Returns whether it did.
    fn merge_within(&mut self, grain_ms: u64, next: Self) -> bool {
        let is_within = self.from_ms / grain_ms == next.until_ms.saturating_sub(1) / grain_ms;
        if is_within {
            self.until_ms = next.until_ms;
            self.used += next.used;
        }
        is_within
    }

    /// The part of the span's usage that lies between two times.
    pub(super) fn used_between(&self, from_ms: u64, until_ms: u64) -> Amounts {
        let overlap_ms = until_ms.min(self.until_ms).saturating_sub(from_ms.max(self.from_ms));
        if overlap_ms == 0 {
            return Amounts::default();
        }
        self.used.times(overlap_ms as f64 / (self.until_ms - self.from_ms) as f64)
    }
}
