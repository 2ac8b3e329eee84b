//! The cliques whose rendezvous the service hosts: those of allocations, and those formed by name.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tightknit_client::{JoinReply, JoinRequest};
use tightknit_collectives::{Generation, Rendezvous};
use tightknit_scheduler::cluster::AllocationId;
use tokio::sync::watch;

use crate::problem::Problem;
use crate::store::{Change, NamedCliqueRecord};

const MAX_NAME_BYTES: usize = 253;
const MAX_NAMED_CLIQUES: usize = 100_000;
/// A named clique that no rank has asked for in this time is forgotten, which frees its name for
/// another size and secret. Members that join again later bring their generation with them.
const NAME_LIFETIME: Duration = Duration::from_secs(600);
/// The most idle names that one request forgets, beside its own.
const MAX_FORGOTTEN_AT_ONCE: usize = 16;

/// The outcome of one request to join.
pub(crate) struct Joined {
    pub reply: JoinReply,
    /// Wakes when the rendezvous changes, and the rank should ask again.
    pub changes: watch::Receiver<()>,
}

#[derive(Default)]
pub(super) struct Cliques {
    of_allocations: BTreeMap<AllocationId, HostedClique>,
    named: BTreeMap<String, NamedClique>,
    /// The keys of `named`, ordered by `last_used`.
    names_by_age: BTreeSet<(Duration, String)>,
}

struct HostedClique {
    rendezvous: Rendezvous,
    changes: watch::Sender<()>,
}

struct NamedClique {
    hosted: HostedClique,
    /// When a rank last asked to join.
    last_used: Duration,
}

impl HostedClique {
    fn new(rendezvous: Rendezvous) -> Self {
        Self { rendezvous, changes: watch::Sender::new(()) }
    }

    /// Handles a request. If the request completes a generation, calls `store` with it.
    fn join(
        &mut self,
        request: JoinRequest,
        now: Duration,
        store: impl FnOnce(&Generation),
    ) -> Result<Joined, Problem> {
        let changes_before = self.rendezvous.changes();
        let generation_before = self.rendezvous.latest().map(Generation::number);
        let reply = self.rendezvous.handle_join(request, now)?;
        if let Some(latest) = self.rendezvous.latest()
            && Some(latest.number()) != generation_before
        {
            store(latest);
        }
        if self.rendezvous.changes() != changes_before {
            self.changes.send_replace(());
        }
        Ok(Joined { reply, changes: self.changes.subscribe() })
    }

    /// Whether the clique has formed, or a rank still waits for it to form.
    fn is_in_use(&self, now: Duration) -> bool {
        self.rendezvous.latest().is_some() || self.rendezvous.is_forming(now)
    }
}

impl Cliques {
    pub fn recover(&mut self, id: AllocationId, rendezvous: Rendezvous) {
        self.of_allocations.insert(id, HostedClique::new(rendezvous));
    }

    pub fn recover_named(&mut self, name: String, record: NamedCliqueRecord, now: Duration) {
        let rendezvous = Rendezvous::new(record.latest.size(), record.secret, Some(record.latest));
        self.insert_named(name, rendezvous, now);
    }

    /// Handles a request to join an allocation's clique. The first request calls `new_rendezvous`.
    pub fn join(
        &mut self,
        id: &AllocationId,
        new_rendezvous: impl FnOnce() -> Rendezvous,
        request: JoinRequest,
        now: Duration,
        changes: &mut Vec<Change>,
    ) -> Result<Joined, Problem> {
        let entry = self.of_allocations.entry(id.clone());
        let clique = entry.or_insert_with(|| HostedClique::new(new_rendezvous()));
        clique.join(request, now, |latest| {
            tracing::info!(allocation = %id, generation = latest.number(), "clique formed");
            changes.push(Change::clique(id, latest));
        })
    }

    /// Forgets an allocation's clique, if there is one.
    pub fn remove(&mut self, id: &AllocationId, changes: &mut Vec<Change>) {
        if self.of_allocations.remove(id).is_some() {
            changes.push(Change::clique_removed(id));
        }
    }

    /// Handles a request to join a named clique. The first request sets the size and the secret.
    pub fn join_named(
        &mut self,
        name: String,
        request: JoinRequest,
        now: Duration,
        changes: &mut Vec<Change>,
    ) -> Result<Joined, Problem> {
        check_name(&name)?;
        self.forget_if_idle(&name, now, changes);
        self.forget_oldest_idle_names(now, changes);
        // An attempt that formed no clique does not bind the name to its size and secret.
        let is_bound = self.named.get(&name).is_some_and(|clique| clique.hosted.is_in_use(now));
        if !is_bound {
            if self.named.len() >= MAX_NAMED_CLIQUES {
                return Err(Problem::full(format!(
                    "{MAX_NAMED_CLIQUES} named cliques are in use, which is the limit; try again \
                     later"
                )));
            }
            self.insert_named(name.clone(), Rendezvous::founded_by(&request)?, now);
        }

        let clique = self.named.get_mut(&name).expect("the name was bound, or has been inserted");
        let secret = request.secret.clone();
        let joined = clique.hosted.join(request, now, |latest| {
            tracing::info!(%name, generation = latest.number(), "clique formed");
            let record = NamedCliqueRecord { secret, latest: latest.clone() };
            changes.push(Change::named_clique(&name, &record));
        })?;
        self.names_by_age.remove(&(clique.last_used, name.clone()));
        self.names_by_age.insert((now, name));
        clique.last_used = now;
        Ok(joined)
    }

    fn insert_named(&mut self, name: String, rendezvous: Rendezvous, now: Duration) {
        let clique = NamedClique { hosted: HostedClique::new(rendezvous), last_used: now };
        if let Some(replaced) = self.named.insert(name.clone(), clique) {
            self.names_by_age.remove(&(replaced.last_used, name.clone()));
        }
        self.names_by_age.insert((now, name));
    }

    fn forget_oldest_idle_names(&mut self, now: Duration, changes: &mut Vec<Change>) {
        for _ in 0..MAX_FORGOTTEN_AT_ONCE {
            let Some((_, oldest)) = self.names_by_age.first().cloned() else { return };
            if !self.forget_if_idle(&oldest, now, changes) {
                return;
            }
        }
    }

    /// Forgets a name whose lifetime has passed. Returns whether it had.
    fn forget_if_idle(&mut self, name: &str, now: Duration, changes: &mut Vec<Change>) -> bool {
        let Some(&NamedClique { last_used, .. }) = self.named.get(name) else { return false };
        if now < last_used + NAME_LIFETIME {
            return false;
        }
        self.named.remove(name);
        self.names_by_age.remove(&(last_used, name.to_owned()));
        changes.push(Change::named_clique_removed(name));
        true
    }
}

fn check_name(name: &str) -> Result<(), Problem> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if name.len() > MAX_NAME_BYTES || !name.bytes().all(is_allowed) {
        return Err(Problem::invalid(format!(
            "a clique's name must be 1 to {MAX_NAME_BYTES} letters, digits, `.`, `_` or `-`"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_request_forgets_only_a_few_idle_names_and_always_its_own() {
        let mut cliques = Cliques::default();
        let mut join = |name: usize, secret: &str, now| {
            let mut request = JoinRequest::default();
            request.secret = secret.into();
            request.size = 1;
            request.attempt = secret.into();
            let mut changes = Vec::new();
            cliques.join_named(name.to_string(), request, now, &mut changes).unwrap();
            changes.iter().filter(|change| change.value.is_none()).count()
        };
        for name in 100..200 {
            join(name, "old", Duration::ZERO);
        }
        assert_eq!(join(199, "new", NAME_LIFETIME), 1 + MAX_FORGOTTEN_AT_ONCE);
    }

    #[test]
    fn a_name_is_bound_while_it_is_in_use_and_then_free() {
        let mut cliques = Cliques::default();
        let mut changes = Vec::new();
        let mut join = |secret: &str, size, second| {
            let mut request = JoinRequest::default();
            request.secret = secret.into();
            request.size = size;
            request.attempt = format!("{second}");
            let now = Duration::from_secs(second);
            let joined = cliques.join_named("job".into(), request, now, &mut changes);
            joined.ok().map(|joined| joined.reply.generation)
        };
        assert_eq!(join("a", 2, 0), Some(None));
        assert_eq!(join("b", 1, 1), None, "a rank is waiting");
        assert_eq!(join("b", 1, 10), Some(Some(1)), "it has given up");
        assert_eq!(join("c", 1, 609), None, "it has formed");
        assert_eq!(join("c", 1, 610), Some(Some(1)));
        assert_eq!(
            Vec::from_iter(changes.iter().map(|change| change.value.is_some())),
            [true, false, true]
        );
    }
}
