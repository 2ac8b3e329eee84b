//! The command loop.

use std::time::Duration;

use super::command::Command;
use super::event::Event;
use super::model::Refusal;
use super::state::Cluster;

impl Cluster {
    /// Carries out a command, and then serves the pending allocations as far as they can be.
    ///
    /// `observe` gets each event, with the cluster as it is just before the event is applied. A
    /// refused command has no events, and changes nothing.
    pub fn handle(
        &mut self,
        command: Command,
        now: Duration,
        mut observe: impl FnMut(&Self, &Event),
    ) -> Result<(), Refusal> {
        let events = self.decide(command, now)?;
        self.apply_observed(events, &mut observe);
        while let Some(step) = self.admission_view(now).run_cycle() {
            self.apply_observed(Event::of_step(step, now), &mut observe);
        }
        Ok(())
    }

    fn apply_observed(&mut self, events: Vec<Event>, observe: &mut impl FnMut(&Self, &Event)) {
        for event in events {
            observe(self, &event);
            self.apply(event);
        }
    }
}
