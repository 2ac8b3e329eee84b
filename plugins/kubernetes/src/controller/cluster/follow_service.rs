//! Keeps the view's ledger entries as the service has them. It blocks, on a thread of its own.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tightknit_client::shared::all_pages;
use tightknit_client::{self as wire, Error, Owner};
use tightknit_scheduler::shared::Solvers;

use super::Entry;
use crate::controller::Shared;

const POLL_TIME: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_secs(1);

pub fn follow_service(shared: &Weak<Shared>) {
    let (mut solvers, mut after, mut last_problem) = (Solvers::default(), None, None);
    while let Some(shared) = shared.upgrade() {
        let mut follower = Follower { shared: &shared, solvers: &mut solvers };
        let outcome = match after {
            None => follower.read_all(),
            Some(id) => follower.read_news(id),
        };
        shared.news.notify_one();
        match outcome {
            Ok(next) => (after, last_problem) = (next, None),
            Err(error) => {
                // After a mere outage the stream goes on where it was.
                after
                    .take_if(|_| matches!(&error, Error::Refused(problem) if problem.status < 500));
                if last_problem.replace(error.to_string()) != last_problem {
                    tracing::warn!("cannot follow the service: {error}; trying again");
                }
                std::thread::sleep(PAUSE);
            }
        }
    }
}

struct Follower<'a> {
    shared: &'a Shared,
    solvers: &'a mut Solvers,
}

impl Follower<'_> {
    /// Returns the event to go on from.
    fn read_all(&mut self) -> Result<Option<u64>, Error> {
        let service = &self.shared.service;
        let next = service.events(None, Duration::ZERO)?.next;
        self.shared.stale().everything = true;
        let mut unlisted = BTreeSet::from_iter(self.shared.cluster().machines.keys().cloned());
        for node in all_pages(|cursor| service.nodes(cursor).map(|page| (page.items, page.next)))? {
            unlisted.remove(&node.name);
            self.enter(&node.name.clone(), Ok(node), true)?;
        }
        unlisted.iter().for_each(|name| self.shared.cluster().set_entry(name, None));
        Ok(Some(next))
    }

    fn read_news(&mut self, after: u64) -> Result<Option<u64>, Error> {
        let page = self.shared.service.events(Some(after), POLL_TIME)?;
        let (mut nodes, mut registered) = (BTreeSet::new(), BTreeSet::new());
        for event in &page.items {
            match event.kind.as_str() {
                "restored" => return Ok(None),
                "node_registered" => registered.extend(&event.node),
                _ => {}
            }
            nodes.extend(&event.node);
            let held = event
                .tenure
                .iter()
                .flat_map(|tenure| &tenure.holdings)
                .map(|holding| &holding.node);
            let cluster = self.shared.cluster();
            nodes.extend(held.filter(|node| {
                cluster.machines.get(*node).is_some_and(|machine| machine.entry.is_some())
            }));
        }
        self.shared
            .stale()
            .ids
            .extend(page.items.iter().filter_map(|event| event.allocation.clone()));
        for name in nodes {
            self.enter(name, self.shared.service.node(name), registered.contains(name))?;
        }
        Ok(Some(page.next))
    }

    fn enter(
        &mut self,
        name: &str,
        node: Result<wire::Node, Error>,
        has_new_topology: bool,
    ) -> Result<(), Error> {
        let known =
            self.shared.cluster().machines.get(name).and_then(|machine| machine.entry.clone());
        let entry = node.and_then(|node| {
            if node.owner != Owner::Kubelet {
                return Ok(None);
            }
            let solver = match known.filter(|_| !has_new_topology) {
                Some(known) => Arc::clone(&known.solver),
                None => self.solvers.share(&self.shared.service.topology(name)?),
            };
            Ok(Some(Entry { node, solver }))
        });
        let entry = match entry {
            Err(Error::Refused(problem)) if problem.status == 404 => None,
            other => other?,
        };
        self.shared.cluster().set_entry(name, entry);
        Ok(())
    }
}
