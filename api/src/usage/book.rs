//! All accounts, and when their records are stored.
//!
//! An account is stored in the same commit as each release, so no usage is lost or counted twice.
//! Rates are not stored: recovery works them out from the live allocations and tenants, each of
//! which has held its GPUs since its own start or since the account's record, whichever is later.
//! For that reason a grant needs no record at all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tightknit_scheduler::cluster::{Cluster, Event};

use super::KEPT_MS;
use super::charges::{self, Charge, Payer};
use super::history::History;
use crate::store::{
    AccountKey, AccountNumber, AccountRecord, Amounts, Change, StoreError, WeekRecord,
};

/// Past this many accounts, new users count as [`OTHERS`].
pub(super) const MAX_NAMED_ACCOUNTS: usize = 20_000;
/// Past this many, so do new queues and models.
const MAX_ACCOUNTS: usize = 25_000;
pub(super) const OTHERS: &str = "(others)";

pub(super) struct Account {
    pub key: AccountKey,
    /// The sum of the rates of the account's charges.
    pub rate: Amounts,
    pub history: History,
    charge_count: usize,
}

/// A [`Charge`] that adds to an account's rate. Every running allocation has one, so it names its
/// account by number.
struct RunningCharge {
    account: AccountNumber,
    rate: Amounts,
    since_ms: u64,
}

#[derive(Default)]
pub(crate) struct UsageBook {
    pub(super) accounts: BTreeMap<AccountNumber, Account>,
    numbers: BTreeMap<AccountKey, AccountNumber>,
    next_number: AccountNumber,
    /// The charges of each payer that has any.
    payers: BTreeMap<Payer, Vec<RunningCharge>>,
    /// The accounts that the next commit must store.
    unsaved: BTreeSet<AccountNumber>,
    /// Each commit also looks at one other account, from this one on, so that unused ones age too.
    next_to_age: AccountNumber,
}

impl UsageBook {
    /// Rebuilds the book from its records, and from what is held in the recovered `cluster`.
    pub fn recover(
        accounts: Vec<(AccountNumber, AccountRecord)>,
        weeks: Vec<WeekRecord>,
        cluster: &Cluster,
        now: Duration,
    ) -> Result<Self, StoreError> {
        let mut book = Self::default();
        for (number, AccountRecord { key, as_of_ms, latest }) in accounts {
            book.insert(number, key, History::new(as_of_ms, latest));
        }
        for WeekRecord { account, week, spans } in weeks {
            let Some(owner) = book.accounts.get_mut(&account) else {
                return Err(StoreError::Damaged(format!("usage account {account} is missing")));
            };
            owner.history.weeks.insert(week, spans.into());
        }

        let now_ms = now.as_millis() as u64;
        let mut live = charges::all(cluster, now_ms);
        live.sort_by_key(|(_, charge)| charge.since_ms);
        for (payer, charge) in live {
            let start_ms = charge.since_ms.clamp(now_ms.saturating_sub(KEPT_MS), now_ms);
            let running = book.start(&charge, start_ms);
            book.payers.entry(payer).or_insert_with(|| Vec::with_capacity(1)).push(running);
        }
        Ok(book)
    }

    /// Follows one event of the core. `cluster` is the state before the event.
    pub fn follow(&mut self, cluster: &Cluster, event: &Event, now: Duration) {
        let now_ms = now.as_millis() as u64;
        for (payer, charges) in charges::after(cluster, event, now_ms) {
            self.replace_charges(payer, charges, now_ms);
        }
    }

    pub(super) fn replace_charges(&mut self, payer: Payer, charges: Vec<Charge>, now_ms: u64) {
        let old = self.payers.get(&payer).map_or(&[][..], Vec::as_slice);
        let mut pairs = old.iter().zip(&charges);
        if old.len() == charges.len() && pairs.all(|(old, new)| self.is_unchanged(old, new)) {
            return;
        }
        for running in self.payers.remove(&payer).unwrap_or_default() {
            self.stop(&running, now_ms);
        }
        let mut started = Vec::with_capacity(charges.len());
        for charge in charges {
            let running = self.start(&charge, now_ms);
            // Recovery would count from the payer's own start.
            if charge.since_ms != now_ms {
                self.unsaved.insert(running.account);
            }
            started.push(running);
        }
        if !started.is_empty() {
            self.payers.insert(payer, started);
        }
    }

    /// A charge that went to a shared account always counts as changed, which only restarts it.
    fn is_unchanged(&self, running: &RunningCharge, charge: &Charge) -> bool {
        self.accounts[&running.account].key == charge.key
            && running.rate == charge.rate
            && running.since_ms == charge.since_ms
    }

    fn start(&mut self, charge: &Charge, time_ms: u64) -> RunningCharge {
        let number = self.find_or_open(&charge.key, time_ms);
        let account = self.advanced(number, time_ms);
        account.rate += charge.rate;
        account.charge_count += 1;
        RunningCharge { account: number, rate: charge.rate, since_ms: charge.since_ms }
    }

    fn stop(&mut self, running: &RunningCharge, time_ms: u64) {
        let account = self.advanced(running.account, time_ms);
        account.rate -= running.rate;
        account.charge_count -= 1;
        self.unsaved.insert(running.account);
    }

    fn advanced(&mut self, number: AccountNumber, time_ms: u64) -> &mut Account {
        let account = self.accounts.get_mut(&number).expect("an account outlasts its charges");
        account.history.advance(account.rate, time_ms);
        account
    }

    /// The account of a key. If it has none and the book is full, one that it shares with others.
    fn find_or_open(&mut self, key: &AccountKey, time_ms: u64) -> AccountNumber {
        if let Some(&number) = self.numbers.get(key) {
            return number;
        }
        let mut key = key.clone();
        if self.accounts.len() >= MAX_NAMED_ACCOUNTS {
            key.user = OTHERS.into();
        }
        if self.accounts.len() >= MAX_ACCOUNTS && !self.numbers.contains_key(&key) {
            key.queue = OTHERS.into();
            key.model = OTHERS.into();
        }
        if let Some(&number) = self.numbers.get(&key) {
            return number;
        }
        let number = self.next_number;
        self.insert(number, key, History::new(time_ms, None));
        self.unsaved.insert(number);
        number
    }

    fn insert(&mut self, number: AccountNumber, key: AccountKey, history: History) {
        self.next_number = self.next_number.max(number.saturating_add(1));
        self.numbers.insert(key.clone(), number);
        let account = Account { key, rate: Amounts::default(), history, charge_count: 0 };
        self.accounts.insert(number, account);
    }

    /// How many accounts wait for a commit.
    pub fn unsaved_accounts(&self) -> usize {
        self.unsaved.len()
    }

    /// Adds the records of the accounts that have changed to `changes`.
    pub fn save(&mut self, now: Duration, changes: &mut Vec<Change>) {
        if self.unsaved.is_empty() {
            return;
        }
        let now_ms = now.as_millis() as u64;
        self.age_next_account(now_ms);
        for number in std::mem::take(&mut self.unsaved) {
            self.save_account(number, now_ms, changes);
        }
    }

    fn age_next_account(&mut self, now_ms: u64) {
        let Some((&number, account)) = self.accounts.range_mut(self.next_to_age..).next() else {
            self.next_to_age = 0;
            return;
        };
        self.next_to_age = number.saturating_add(1);
        account.history.age(now_ms);
        if account.has_lapsed(now_ms) || !account.history.unsaved_weeks.is_empty() {
            self.unsaved.insert(number);
        }
    }

    fn save_account(&mut self, number: AccountNumber, now_ms: u64, changes: &mut Vec<Change>) {
        let Some(account) = self.accounts.get_mut(&number) else { return };
        account.history.age(now_ms);
        for week in std::mem::take(&mut account.history.unsaved_weeks) {
            let spans = account.history.weeks.get(&week).map(|spans| &**spans);
            changes.push(Change::usage_week(number, week, spans));
        }
        if account.has_lapsed(now_ms) {
            changes.push(Change::usage_account(number, None));
            self.numbers.remove(&account.key);
            self.accounts.remove(&number);
            return;
        }
        let History { as_of_ms, latest, .. } = account.history;
        let record = AccountRecord { key: account.key.clone(), as_of_ms, latest };
        changes.push(Change::usage_account(number, Some(&record)));
    }
}

impl Account {
    /// Whether the account holds nothing, and has used nothing that is still kept.
    fn has_lapsed(&self, now_ms: u64) -> bool {
        self.charge_count == 0
            && self.history.weeks.is_empty()
            && self.history.as_of_ms < now_ms.saturating_sub(KEPT_MS)
    }
}
