//! Keeps the cache's nodes as the service has them, and marks the allocations that change there.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tightknit_client::shared::{Backoff, EventKind, all_pages};
use tightknit_client::{self as wire, Error, Owner};
use tightknit_scheduler::Solver;
use tightknit_scheduler::shared::Solvers;

use crate::controller::cache::ServiceNode;
use crate::controller::cache::dra::GpuId;
use crate::controller::context::Context;

/// How long one call waits for the service's next event.
const LONG_POLL_TIME: Duration = Duration::from_secs(20);

/// Lists the service's nodes and then follows its events, until the context is dropped. It blocks,
/// so it needs a thread of its own.
pub fn watch_service(context: &Weak<Context>) {
    let mut watcher = ServiceWatcher::default();
    let mut backoff = Backoff::background();
    while let Some(context) = context.upgrade() {
        let outcome = watcher.poll(&context);
        context.wake_gang_loop.notify_one();
        context.wake_dra_loop.notify_one();
        match outcome {
            Ok(()) => {
                watcher.last_error = None;
                backoff.reset();
            }
            Err(error) => {
                watcher.handle_error(error);
                std::thread::sleep(backoff.next_pause());
            }
        }
    }
}

#[derive(Default)]
struct ServiceWatcher {
    /// The event to go on from, or `None` if everything must be listed first.
    cursor: Option<u64>,
    /// Nodes with the same topology share one solver.
    solvers: Solvers,
    /// Is kept so that an outage is logged once.
    last_error: Option<Error>,
}

impl ServiceWatcher {
    fn handle_error(&mut self, error: Error) {
        // After a mere outage the events go on from where they were.
        if !error.is_transient() {
            self.cursor = None;
        }
        if self.last_error.as_ref() != Some(&error) {
            tracing::warn!("cannot follow the service: {error}; trying again");
        }
        self.last_error = Some(error);
    }

    fn poll(&mut self, context: &Context) -> Result<(), Error> {
        match self.cursor {
            None => self.list_all(context),
            Some(cursor) => self.follow_events(context, cursor),
        }
    }

    fn list_all(&mut self, context: &Context) -> Result<(), Error> {
        let service = &context.service;
        // The cursor is read before the list, so that no change falls between the two.
        let cursor = service.events(None, Duration::ZERO)?.next;
        context.stale_allocations().all = true;

        let mut unlisted: BTreeSet<String> =
            context.cache().label_drift.service_nodes().cloned().collect();
        let views = all_pages(|page| service.nodes(page).map(|page| (page.items, page.next)))?;
        for view in views {
            let name = view.name.clone();
            unlisted.remove(&name);
            let node = self.with_solver(context, view, None);
            store_node(context, &name, node)?;
        }
        for name in unlisted {
            context.cache().remove_service_node(&name);
        }
        context.mark_service_nodes_listed();
        self.cursor = Some(cursor);
        Ok(())
    }

    /// Waits for events, and reads again each node that they touch.
    fn follow_events(&mut self, context: &Context, cursor: u64) -> Result<(), Error> {
        let page = context.service.events(Some(cursor), LONG_POLL_TIME)?;
        let mut changed_nodes = BTreeSet::new();
        let mut registered_nodes = BTreeSet::new();
        for event in &page.items {
            match EventKind::of(event) {
                Some(EventKind::Restored) => {
                    self.cursor = None;
                    return Ok(());
                }
                Some(EventKind::NodeRegistered) => registered_nodes.extend(&event.node),
                _ => {}
            }
            changed_nodes.extend(&event.node);
            let cache = context.cache();
            for holding in event.tenure.iter().flat_map(|tenure| &tenure.holdings) {
                if cache.service_node(&holding.node).is_some() {
                    changed_nodes.insert(&holding.node);
                }
            }
        }

        let allocations = page.items.iter().filter_map(|event| event.allocation.clone());
        context.stale_allocations().ids.extend(allocations);
        for name in changed_nodes {
            // A node that has registered may have a new topology, and so needs a new solver.
            let solver = if registered_nodes.contains(name) {
                None
            } else {
                context.cache().service_node(name).map(|node| Arc::clone(&node.solver))
            };
            let view = context.service.node(name);
            let node = view.and_then(|view| self.with_solver(context, view, solver));
            store_node(context, name, node)?;
        }
        self.cursor = Some(page.next);
        Ok(())
    }

    /// Pairs a node with `known_solver`, or else with the solver for its topology at the service.
    /// Returns `None` for a node whose GPUs no kubelet owns, of which only the labels are kept.
    fn with_solver(
        &mut self,
        context: &Context,
        view: wire::Node,
        known_solver: Option<Arc<Solver>>,
    ) -> Result<Option<ServiceNode>, Error> {
        context.cache().set_service_labels(&view.name, Some(view.labels.clone()));
        if view.owner != Owner::Kubelet {
            return Ok(None);
        }
        let solver = match known_solver {
            Some(solver) => solver,
            None => {
                let topology = context.service.topology(&view.name)?;
                if context.dra {
                    context.cache().dra.set_gpu_ids(&view.name, Some(GpuId::all_of(&topology)));
                }
                self.solvers.share(&topology)
            }
        };
        Ok(Some(ServiceNode { view, solver }))
    }
}

/// Puts what was read of a node into the cache. "Not found" removes the node.
fn store_node(
    context: &Context,
    name: &str,
    node: Result<Option<ServiceNode>, Error>,
) -> Result<(), Error> {
    match node {
        Ok(node) => context.cache().set_service_node(name, node),
        Err(Error::Refused(problem)) if problem.status == 404 => {
            context.cache().remove_service_node(name);
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cursor_after_refusal(status: u16, code: &str) -> Option<u64> {
        let mut problem = wire::Problem::default();
        problem.status = status;
        problem.code = code.into();
        let mut watcher = ServiceWatcher { cursor: Some(7), ..ServiceWatcher::default() };
        watcher.handle_error(Error::Refused(problem));
        watcher.cursor
    }

    #[test]
    fn only_a_lasting_error_has_all_nodes_listed_again() {
        assert_eq!(cursor_after_refusal(429, "busy"), Some(7));
        assert_eq!(cursor_after_refusal(503, "unavailable"), Some(7));
        assert_eq!(cursor_after_refusal(410, "gone"), None);
    }
}
