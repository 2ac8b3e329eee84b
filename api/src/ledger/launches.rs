//! Commands for agents to start, and the output on its way back. Only the commands are stored.

use std::collections::{BTreeMap, HashMap};

use axum::http::StatusCode;
use tightknit_client::{Launch, Output, Outputs, Taken, Task, Work};
use tightknit_scheduler::cluster::{AllocationId, NodeName, Refusal, State};

use super::{Ledger, Topic};
use crate::grant::{self, Access};
use crate::problem::Problem;
use crate::store::{Change, LaunchRecord};

/// A reply has no more nodes' output once it is past this.
const MAX_REPLY_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Launches(HashMap<AllocationId, Launched>);

struct Launched {
    record: LaunchRecord,
    offered: BTreeMap<NodeName, Output>,
    taken: BTreeMap<NodeName, u64>,
}

impl Launched {
    fn new(record: LaunchRecord) -> Self {
        Self { record, offered: BTreeMap::new(), taken: BTreeMap::new() }
    }
}

impl Launches {
    pub fn recover(records: Vec<(AllocationId, LaunchRecord)>) -> Self {
        Self(records.into_iter().map(|(id, record)| (id, Launched::new(record))).collect())
    }

    fn get(&mut self, id: &AllocationId) -> Result<&mut Launched, Problem> {
        self.0.get_mut(id).ok_or_else(|| {
            Problem::new(
                StatusCode::NOT_FOUND,
                "not_found",
                "nothing is launched on this allocation",
            )
        })
    }
}

impl Ledger {
    pub fn launch(
        &mut self,
        id: &AllocationId,
        launch: Launch,
        owner: Option<String>,
    ) -> Result<(), Problem> {
        let (allocation, conflict) =
            (self.allocation(id)?, |code, detail| Problem::new(StatusCode::CONFLICT, code, detail));
        match self.launches.0.get(id) {
            Some(earlier) if earlier.record.launch == launch => return Ok(()),
            Some(_) => {
                return Err(conflict(
                    "launched",
                    "another command has been launched on this allocation; ask for a new one"
                        .into(),
                ));
            }
            None if allocation.state != State::Granted => {
                return Err(Problem::not_granted(allocation.state));
            }
            None => {}
        }
        let (mut instances, mut first_address) = (BTreeMap::new(), None);
        for name in allocation.containers.iter().map(|container| &container.node) {
            let agent = self.cluster.node(name).and_then(|node| node.health.agent.as_ref());
            let agent = agent.filter(|agent| agent.launch_address.is_some()).ok_or_else(|| {
                conflict("no_launcher", format!("node {name} has no agent that starts ranks; require `launcher` when you allocate"))
            })?;
            instances.insert(name.clone(), agent.instance.clone());
            first_address = first_address.or_else(|| agent.launch_address.clone());
        }
        let record = LaunchRecord {
            launch,
            owner,
            instances,
            first_address: first_address.unwrap_or_default(),
            stop: false,
        };
        self.launches.0.insert(id.clone(), Launched::new(record));
        self.note_on_allocation("launched", id, None);
        self.store_launch(id);
        Ok(())
    }

    pub fn stop_launch(&mut self, id: &AllocationId) -> Result<(), Problem> {
        if !std::mem::replace(&mut self.launches.get(id)?.record.stop, true) {
            self.store_launch(id);
        }
        Ok(())
    }

    /// An allocation is no longer granted. Its output flows until it is released.
    pub(super) fn end_launch(&mut self, id: &AllocationId, is_released: bool) {
        if !self.launches.0.contains_key(id) {
            return;
        }
        let _ = self.stop_launch(id);
        if is_released {
            self.launches.0.remove(id);
            self.uncommitted.push(Change::launch(id, None));
            self.watchers.wake(&Topic::Output(id.clone()));
        }
    }

    fn store_launch(&mut self, id: &AllocationId) {
        let record = &self.launches.0[id].record;
        self.uncommitted.push(Change::launch(id, Some(record)));
        record.instances.keys().for_each(|name| self.watchers.wake(&Topic::Node(name.clone())));
    }

    /// What the agent of a node needs to know.
    pub fn work(
        &self,
        name: &NodeName,
        url: &str,
        known_revision: Option<&str>,
    ) -> Result<Work, Problem> {
        let node = self.cluster.node(name).ok_or(Refusal::UnknownNode)?;
        let mut launched = Vec::from_iter(
            node.holders.iter().filter_map(|&(id, _)| Some((id, &self.launches.0.get(id)?.record))),
        );
        launched.sort_by_key(|&(id, _)| id);
        let mut work = Work::default();
        work.endings = node.health.endings;
        work.revision = grant::revision((
            work.endings,
            Vec::from_iter(launched.iter().map(|(id, record)| (id, record.stop))),
        ));
        // The variables of a large gang take time to make, so they are not made for one who has them.
        for (id, record) in launched.into_iter().filter(|_| known_revision != Some(&work.revision))
        {
            let (allocation, mut task) = (self.allocation(id)?, Task::default());
            (task.allocation, task.owner, task.stop) =
                (id.to_string(), record.owner.clone(), record.stop);
            (task.launch, task.first_address) =
                (record.launch.clone(), record.first_address.clone());
            task.instance = record.instances.get(name).cloned().unwrap_or_default();
            let access = Access { url, secret: Some(self.secret(allocation)) };
            task.containers =
                grant::containers(&self.cluster, allocation, Some(&access), Some(name));
            work.tasks.push(task);
        }
        Ok(work)
    }

    /// Keeps a node's output for the reader, and gives how much of it has been taken.
    pub fn offer_output(
        &mut self,
        id: &AllocationId,
        name: &NodeName,
        output: Output,
    ) -> Result<u64, Problem> {
        let launched = self.launches.get(id)?;
        launched.record.instances.get(name).ok_or(Refusal::UnknownNode)?;
        let taken = launched.taken.get(name).copied().unwrap_or(0);
        if output.end() > taken || output.exit.is_some() {
            launched.offered.insert(name.clone(), output);
            self.watchers.wake(&Topic::Output(id.clone()));
        }
        Ok(taken)
    }

    pub fn take_output(&mut self, id: &AllocationId, taken: &Taken) -> Result<Outputs, Problem> {
        let launched = self.launches.get(id)?;
        for (name, &count) in &taken.taken {
            let name = NodeName::new(name)?;
            if launched.record.instances.contains_key(&name)
                && launched.taken.insert(name.clone(), count) != Some(count)
            {
                self.watchers.wake(&Topic::Taken(id.clone(), name));
            }
        }
        // An agent that has restarted no longer knows how far its output had come.
        let is_news = |name: &NodeName, output: &Output| match launched.taken.get(name) {
            Some(&u64::MAX) => false,
            taken => output.end() > taken.copied().unwrap_or(0) || output.exit.is_some(),
        };
        launched.offered.retain(|name, output| is_news(name, output));
        let (mut outputs, mut bytes) = (Outputs::default(), 0);
        for (name, output) in &launched.offered {
            if bytes < MAX_REPLY_BYTES {
                bytes += output.chunks.iter().map(|chunk| chunk.base64.len()).sum::<usize>();
                outputs.nodes.insert(name.to_string(), output.clone());
            }
        }
        Ok(outputs)
    }
}
