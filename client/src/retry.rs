//! The one retry policy: which failures are worth another attempt, and how long to pause first.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};

use crate::Error;

impl Error {
    /// Whether the same call may succeed a moment later: no answer came, the service or a proxy
    /// failed or has no leader, or the service was busy.
    #[doc(hidden)]
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. } => true,
            Self::Refused(problem) => match problem.status {
                // `full` means that a limit is reached, and stays so until something is removed.
                429 => problem.code != "full",
                500 | 502 | 503 | 504 => true,
                _ => false,
            },
            Self::BadCall(_) | Self::BadReply { .. } => false,
        }
    }
}

/// The pauses between attempts. They double up to a limit. Each is between half and all of its
/// nominal length, at random, so that callers that failed together do not return together.
#[derive(Debug)]
pub struct Backoff {
    schedule: ExponentialBuilder,
    pauses: <ExponentialBuilder as BackoffBuilder>::Backoff,
    longest: Duration,
}

impl Backoff {
    /// For a call that somebody is waiting for: from 20 ms to 500 ms.
    pub fn interactive() -> Self {
        Self::new(Duration::from_millis(20), Duration::from_millis(500))
    }

    /// For a loop that runs as long as its process, perhaps on every node: from 200 ms to 5 s.
    pub fn background() -> Self {
        Self::new(Duration::from_millis(200), Duration::from_secs(5))
    }

    /// Pauses whose nominal length doubles from `first` to `longest`.
    pub fn new(first: Duration, longest: Duration) -> Self {
        // backon's jitter adds up to 100 % to a pause, so backon is given half of each length.
        let schedule = ExponentialBuilder::new()
            .with_min_delay(first / 2)
            .with_max_delay(longest / 2)
            .with_jitter()
            .without_max_times();
        Self { schedule, pauses: schedule.build(), longest }
    }

    /// How long to pause before the next attempt.
    pub fn next_pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or(self.longest)
    }

    /// The limit of the pauses.
    pub fn longest_pause(&self) -> Duration {
        self.longest
    }

    /// Starts again from the shortest pause, as after a success.
    pub fn reset(&mut self) {
        self.pauses = self.schedule.build();
    }
}

/// Repeats a call that is safe to repeat while it fails with a transient error, for about
/// `time_limit`. Returns the last outcome.
///
/// `should_retry` sees the error before each pause. It can warn the user, or return false to stop.
pub fn retry_transient<T>(
    time_limit: Duration,
    mut call: impl FnMut() -> Result<T, Error>,
    mut should_retry: impl FnMut(&Error) -> bool,
) -> Result<T, Error> {
    let start = Instant::now();
    let mut backoff = Backoff::interactive();
    loop {
        let error = match call() {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        if !error.is_transient() || start.elapsed() >= time_limit || !should_retry(&error) {
            return Err(error);
        }
        std::thread::sleep(backoff.next_pause());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Problem;

    fn refusal(status: u16, code: &str) -> Error {
        Error::Refused(Problem { status, code: code.into(), ..Problem::default() })
    }

    /// Runs `retry_transient` on a call that gives these errors and then succeeds. Returns the
    /// outcome and the number of attempts.
    fn run(errors: &[Error], time_limit: Duration, go_on: bool) -> (Result<(), Error>, usize) {
        let mut attempts = 0;
        let call = || {
            attempts += 1;
            errors.get(attempts - 1).cloned().map_or(Ok(()), Err)
        };
        let outcome = retry_transient(time_limit, call, |_| go_on);
        (outcome, attempts)
    }

    #[test]
    fn only_failures_that_can_pass_are_transient() {
        let unreachable = Error::Unreachable { url: String::new(), cause: String::new() };
        let bad_reply = Error::BadReply { url: String::new(), cause: String::new() };
        for (error, is_transient) in [
            (unreachable, true),
            (refusal(429, "busy"), true),
            (refusal(429, ""), true),
            (refusal(500, ""), true),
            (refusal(502, ""), true),
            (refusal(503, "unavailable"), true),
            (refusal(429, "full"), false),
            (refusal(404, "not_found"), false),
            (refusal(409, "no_fit"), false),
            (refusal(501, ""), false),
            (bad_reply, false),
            (Error::BadCall(String::new()), false),
        ] {
            assert_eq!(error.is_transient(), is_transient, "{error:?}");
        }
    }

    #[test]
    fn pauses_double_up_to_the_limit_and_start_again_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(10));
        for _ in 0..2 {
            for nominal in [2.0, 4.0, 8.0, 10.0, 10.0] {
                let pause = backoff.next_pause().as_secs_f64();
                assert!((nominal / 2.0..=nominal).contains(&pause), "{pause} for {nominal}");
            }
            backoff.reset();
        }
    }

    #[test]
    fn a_call_is_repeated_until_it_works_fails_for_good_or_is_given_up() {
        let busy = refusal(429, "busy");
        let gone = refusal(404, "not_found");
        let minute = Duration::from_secs(60);
        let twice_busy = [busy.clone(), busy.clone()];
        assert_eq!(run(&twice_busy, minute, true), (Ok(()), 3));
        assert_eq!(run(&[busy.clone(), gone.clone()], minute, true), (Err(gone), 2));
        assert_eq!(run(&twice_busy, minute, false), (Err(busy.clone()), 1));
        assert_eq!(run(&twice_busy, Duration::ZERO, true), (Err(busy), 1));
    }
}
