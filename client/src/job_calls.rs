//! The client's methods for jobs, their logs and their terminals.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use ureq::http::Method;

use crate::call::{Call, escaped};
use crate::rest::{allocation_path, node_path};
use crate::{
    Client, Error, Job, JobChange, JobPage, JobQuery, JobRequest, LogBatch, LogEvent, LogRequest,
    TerminalInput,
};

/// How much longer than other calls a whole log may take.
const LOG_TIME: Duration = Duration::from_secs(600);
/// The service ends a stream of output after a minute, and the reader then asks for the rest.
const STREAM_TIME: Duration = Duration::from_secs(60);
/// How long the service may hold a call of the relay while the other side is not ready.
const RELAY_TIME: Duration = Duration::from_secs(20);

impl Client {
    /// Submits a job or an array. A repeat with the same `idempotency_key` gets the same job.
    /// Without a key, the client makes one for its own repeats.
    pub fn submit(
        &self,
        request: &JobRequest,
        idempotency_key: Option<&str>,
    ) -> Result<Job, Error> {
        self.create("jobs", request, idempotency_key)
    }

    /// The current state of a job or an array.
    pub fn job(&self, id: &str) -> Result<Job, Error> {
        self.fetch(Call::new(Method::GET, job_path(id, "")))
    }

    /// Returns the job once its state or attempts differ from those of `known`, or after `wait`,
    /// which is at most a minute.
    pub fn await_job_change(&self, known: &Job, wait: Duration) -> Result<Job, Error> {
        let call = Call::new(Method::GET, job_path(&known.id, ""));
        self.fetch(call.long_poll(wait).query("after", Some(&known.revision)))
    }

    /// Returns the job once it has ended, or after `wait`, which is at most a minute.
    pub fn await_job_end(&self, id: &str, wait: Duration) -> Result<Job, Error> {
        self.fetch(Call::new(Method::GET, job_path(id, "")).long_poll(wait))
    }

    /// A page of jobs.
    pub fn jobs(&self, query: &JobQuery) -> Result<JobPage, Error> {
        let JobQuery { array, user, queue, name, search, state, ended, count, cursor, limit } =
            query;
        let state = state.map(|state| serde_json::json!(state));
        let call = Call::new(Method::GET, "jobs")
            .query("array", array.as_ref())
            .query("user", user.as_ref())
            .query("queue", queue.as_ref())
            .query("name", name.as_ref())
            .query("search", search.as_ref())
            .query("state", state.as_ref().and_then(|state| state.as_str()))
            .query("ended", *ended)
            .query("count", *count)
            .query("cursor", cursor.as_ref())
            .query("limit", *limit);
        self.fetch(call)
    }

    /// Changes the priority of a job or a whole array.
    pub fn change_job(&self, id: &str, change: &JobChange) -> Result<Job, Error> {
        self.fetch(Call::new(Method::PATCH, job_path(id, "")).json(change))
    }

    /// Cancels a job or a whole array. The call is safe to repeat.
    pub fn cancel(&self, id: &str) -> Result<(), Error> {
        self.send(Call::new(Method::DELETE, job_path(id, "")))
    }

    /// The output so far of one attempt of a job; of the last if `attempt` is `None`.
    pub fn logs(&self, id: &str, attempt: Option<usize>) -> Result<Vec<u8>, Error> {
        let call = Call::new(Method::GET, job_path(id, "/logs")).query("attempt", attempt);
        self.transport.send(&call.extra_time(LOG_TIME))
    }

    /// An attempt's output as it arrives. The events may break off at any point; ask again for the
    /// nodes that have not finished.
    #[doc(hidden)]
    pub fn stream_output(
        &self,
        id: &str,
        request: &LogRequest,
    ) -> Result<impl Iterator<Item = LogEvent> + use<>, Error> {
        let call = Call::new(Method::POST, job_path(id, "/output")).json(request);
        let reply = self.transport.open(&call.extra_time(STREAM_TIME))?;
        Ok(BufReader::new(reply).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()))
    }

    /// Types on the terminal of a job's allocation, and returns once the node has the input.
    #[doc(hidden)]
    pub fn type_on_terminal(&self, allocation: &str, input: &TerminalInput) -> Result<(), Error> {
        let call = Call::new(Method::PUT, allocation_path(allocation, "/terminal"));
        self.send(call.json(input).extra_time(RELAY_TIME))
    }

    /// For an agent: passes a batch to the reader of a log, and returns once there is room for it.
    #[doc(hidden)]
    pub fn send_log(&self, node: &str, stream: &str, batch: &LogBatch) -> Result<(), Error> {
        let path = node_path(node, &format!("/logs/{}", escaped(stream)));
        self.send(Call::new(Method::PUT, path).json(batch).extra_time(RELAY_TIME))
    }

    /// For an agent: confirms a terminal's input up to the sequence number `after`, and waits for
    /// the next. If none comes, the reply's number is not above `after`.
    #[doc(hidden)]
    pub fn terminal_input(
        &self,
        node: &str,
        allocation: &str,
        after: u64,
    ) -> Result<TerminalInput, Error> {
        let path = node_path(node, &format!("/terminals/{}", escaped(allocation)));
        self.fetch(Call::new(Method::GET, path).query("after", Some(after)).extra_time(RELAY_TIME))
    }
}

fn job_path(id: &str, suffix: &str) -> String {
    format!("jobs/{}{suffix}", escaped(id))
}
