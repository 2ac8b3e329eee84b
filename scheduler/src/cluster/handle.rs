//! The command loop.

use std::time::Duration;

use super::admission::SearchBudget;
use super::command::Command;
use super::event::Event;
use super::model::Refusal;
use super::state::Cluster;

impl Cluster {
    /// Carries out a command, and then serves the pending allocations as far as they can be.
    ///
    /// `observe` gets each event, with the cluster as it is just before the event is applied. A
    /// refused command has no events, and changes nothing. A command that at most moves deadlines,
    /// as most reports and renewals do, serves nothing, unless it is a tick or a resumption.
    pub fn handle(
        &mut self,
        command: Command,
        now: Duration,
        mut observe: impl FnMut(&Self, &Event),
    ) -> Result<(), Refusal> {
        let is_tick = matches!(command, Command::Tick | Command::TickUpTo(_));
        let always_serves = is_tick || matches!(command, Command::Resume);
        let events = self.decide(command, now)?;
        let serves = always_serves || !events.iter().all(Event::only_moves_deadlines);
        self.apply_observed(events, &mut observe);
        // A command that changes nothing, as most reports and all renewals, schedules nothing.
        if !serves {
            return Ok(());
        }
        let mut budget = SearchBudget::new(is_tick);
        while let Some(step) = self.plan_editor().run_cycle(now, &mut budget) {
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
