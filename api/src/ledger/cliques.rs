//! The cliques whose rendezvous the service hosts: an allocation's own, and those formed by name.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use axum::http::StatusCode;
use tightknit_client::{JoinReply, JoinRequest};
use tightknit_collectives::{Generation, Rendezvous};
use tightknit_scheduler::cluster::AllocationId;
use tokio::sync::watch;

use crate::problem::Problem;
use crate::store::{Change, NamedCliqueRecord};

const MAX_NAME_BYTES: usize = 253;
const MAX_NAMED_CLIQUES: usize = 100_000;
/// A name that no rank has asked for in this time is free for another size and secret. Members that
/// join again bring their generation with them.
const NAME_LIFETIME: Duration = Duration::from_secs(600);

/// The receiver wakes when the rank should ask again.
pub(crate) type Joined = (JoinReply, watch::Receiver<()>);

#[derive(Default)]
pub(crate) struct Cliques {
    of_allocations: HashMap<AllocationId, Hosted>,
    named: HashMap<String, (Hosted, Duration)>,
    /// The names by when they were last asked for.
    by_age: BTreeSet<(Duration, String)>,
}

struct Hosted {
    rendezvous: Rendezvous,
    changes: watch::Sender<()>,
}

impl Hosted {
    fn new(rendezvous: Rendezvous) -> Self {
        Self { rendezvous, changes: watch::Sender::new(()) }
    }

    /// Calls `formed` if the request completes a generation, which must then be stored.
    fn join(
        &mut self,
        request: JoinRequest,
        now: Duration,
        formed: impl FnOnce(&Generation),
    ) -> Result<Joined, Problem> {
        let Self { rendezvous, changes } = self;
        let (changes_before, generation_before) =
            (rendezvous.changes(), rendezvous.latest().map(Generation::number));
        let reply = rendezvous.handle_join(request, now)?;
        rendezvous.latest().filter(|latest| Some(latest.number()) != generation_before).map(formed);
        if rendezvous.changes() != changes_before {
            changes.send_replace(());
        }
        Ok((reply, changes.subscribe()))
    }
}

impl Cliques {
    pub fn recover(&mut self, id: AllocationId, rendezvous: Rendezvous) {
        self.of_allocations.insert(id, Hosted::new(rendezvous));
    }

    pub fn recover_named(
        &mut self,
        name: String,
        NamedCliqueRecord { secret, latest }: NamedCliqueRecord,
        now: Duration,
    ) {
        self.keep(name, Hosted::new(Rendezvous::new(latest.size(), secret, Some(latest))), now);
    }

    pub fn join(
        &mut self,
        id: &AllocationId,
        found: impl FnOnce() -> Rendezvous,
        request: JoinRequest,
        now: Duration,
        changes: &mut Vec<Change>,
    ) -> Result<Joined, Problem> {
        let hosted = self.of_allocations.entry(id.clone()).or_insert_with(|| Hosted::new(found()));
        hosted.join(request, now, |latest| {
            tracing::info!(allocation = %id, generation = latest.number(), "clique formed");
            changes.push(Change::clique(id, latest));
        })
    }

    pub fn remove(&mut self, id: &AllocationId, changes: &mut Vec<Change>) {
        changes.extend(self.of_allocations.remove(id).map(|_| Change::clique_removed(id)));
    }

    pub fn join_named(
        &mut self,
        name: String,
        request: JoinRequest,
        now: Duration,
        changes: &mut Vec<Change>,
    ) -> Result<Joined, Problem> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if name.len() > MAX_NAME_BYTES || !name.bytes().all(is_plain) {
            return Err(Problem::invalid(format!(
                "a clique's name must be 1 to {MAX_NAME_BYTES} letters, digits, `.`, `_` or `-`"
            )));
        }
        self.forget_idle(now, changes);
        // A try that came to nothing does not bind the name to its size.
        let binds = |hosted: &Hosted| {
            hosted.rendezvous.latest().is_some() || hosted.rendezvous.is_forming(now)
        };
        if !self.named.get(&name).is_some_and(|(hosted, _)| binds(hosted)) {
            if self.named.len() >= MAX_NAMED_CLIQUES {
                let detail = format!(
                    "{MAX_NAMED_CLIQUES} named cliques are in use, which is the limit; try again later"
                );
                return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, "full", detail));
            }
            self.keep(name.clone(), Hosted::new(Rendezvous::founded_by(&request)?), now);
        }
        let (hosted, last_asked) = self.named.get_mut(&name).expect("it was just kept");
        let secret = request.secret.clone();
        let joined = hosted.join(request, now, |latest| {
            tracing::info!(%name, generation = latest.number(), "clique formed");
            changes.push(Change::named_clique(
                &name,
                &NamedCliqueRecord { secret, latest: latest.clone() },
            ));
        })?;
        self.by_age.remove(&(std::mem::replace(last_asked, now), name.clone()));
        self.by_age.insert((now, name));
        Ok(joined)
    }

    fn keep(&mut self, name: String, hosted: Hosted, now: Duration) {
        if let Some((_, last_asked)) = self.named.insert(name.clone(), (hosted, now)) {
            self.by_age.remove(&(last_asked, name.clone()));
        }
        self.by_age.insert((now, name));
    }

    fn forget_idle(&mut self, now: Duration, changes: &mut Vec<Change>) {
        while self.by_age.first().is_some_and(|(last_asked, _)| *last_asked + NAME_LIFETIME <= now)
        {
            let (_, name) = self.by_age.pop_first().expect("it has a first");
            self.named.remove(&name);
            changes.push(Change::named_clique_removed(&name));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_bound_while_it_is_in_use_and_then_free() {
        let (mut cliques, mut changes) = (Cliques::default(), Vec::new());
        let mut join = |secret: &str, size, second| {
            let mut request = JoinRequest::default();
            (request.secret, request.size, request.attempt) =
                (secret.into(), size, format!("{second}"));
            let joined = cliques.join_named(
                "job".into(),
                request,
                Duration::from_secs(second),
                &mut changes,
            );
            joined.ok().map(|(reply, _)| reply.generation)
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
