//! From a command to its events. Nothing here changes the state.

mod agents;
mod allocations;
mod clock;
mod nodes;
mod rebind;
mod release;
mod settings;

use std::time::Duration;

use super::command::Command;
use super::event::Event;
use super::model::Refusal;
use super::state::Cluster;

impl Cluster {
    /// What a command leads to at time `now`. No events means that there was nothing to do.
    /// Deciding [`Command::Allocate`] without applying its events is a dry run.
    pub fn decide(&self, command: Command, now: Duration) -> Result<Vec<Event>, Refusal> {
        match command {
            Command::Register(name, topology) => self.register(name, topology),
            Command::RegisterByAgent(name, topology) => self.register_by_agent(name, topology),
            Command::Configure(name, settings) => self.configure(name, settings, now),
            Command::SetMeasurement(name, measurement) => {
                self.record_measurement(name, measurement)
            }
            Command::Remove(name) => self.remove_node(name),
            Command::Report(name, report) => self.take_report(name, report, now),
            Command::Confirm(name) => self.confirm(&name, now),
            Command::ForgetAgent(name) => self.forget_agent(&name, now),
            Command::SetDomains(domains) => self.replace_domains(domains),
            Command::SetQueues(queues) => self.replace_queues(queues, now),
            Command::Allocate(id, spec) => self.allocate(id, spec, now),
            Command::SetNodeFilter(id, filter) => self.replace_node_filter(&id, filter),
            Command::SetPriority(id, priority) => self.set_priority(&id, priority),
            Command::Renew(id) => self.renew(id, now),
            Command::Release(id) => self.release(&id, now),
            Command::ReleaseIdle(id) => self.release_idle(&id, now),
            Command::Tick => Ok(self.tick(now, usize::MAX, now)),
            Command::TickUpTo(due_by) => Ok(self.tick(due_by, clock::MAX_TIMERS_PER_TICK, now)),
            Command::Postpone(pause) => Ok(self.postpone(pause, now)),
            Command::Resume => Ok(self.resume(now)),
            Command::SetTimeLeft(left) => Ok(self.set_time_left(left, now)),
        }
    }
}
