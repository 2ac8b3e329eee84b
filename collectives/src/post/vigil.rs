//! A wait that has grown long, and all that may end it.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::inquiry::Wait;
use super::peer::Frame;
use super::state::State;
use super::{FAREWELL_TIME, NEWS_TIME, Post, Verdict};
use crate::Error;

/// How often a sleeping rank looks up.
pub(crate) const TICK: Duration = Duration::from_millis(50);
/// A longer gap means that this process was suspended, probably with its whole job.
const LONGEST_TICK: Duration = Duration::from_secs(1);

/// Asked during long waits whether the program wants to give up.
pub(crate) type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// Counts time, less that in which this process was suspended.
pub(crate) struct Stopwatch {
    counted: Duration,
    last_tick: Instant,
}

impl Stopwatch {
    pub fn since(start: Instant) -> Self {
        Self { counted: Duration::ZERO, last_tick: start }
    }

    /// The time so far. It must be read about once a `TICK`.
    pub fn tick(&mut self) -> Duration {
        self.lap();
        self.counted
    }

    /// The time since it was last read.
    pub fn lap(&mut self) -> Duration {
        let lap =
            std::mem::replace(&mut self.last_tick, Instant::now()).elapsed().min(LONGEST_TICK);
        self.counted += lap;
        lap
    }
}

/// While it lives, a rank that asks is told what this one waits for.
pub(crate) struct Vigil<'a> {
    post: &'a Post,
    number: u64,
    wait: Wait,
    waited: Stopwatch,
}

impl<'a> Vigil<'a> {
    /// With no `peers`, the wait is for this rank's GPU.
    pub fn new(post: &'a Post, since: Instant, peers: Vec<usize>, call: &dyn Display) -> Self {
        let wait = Wait { peers, call: call.to_string() };
        let mut state = post.lock();
        let number = state.waits.last_key_value().map_or(0, |(last, _)| last + 1);
        state.waits.insert(number, wait.clone());
        Self { post, number, wait, waited: Stopwatch::since(since) }
    }

    /// Due about once a `TICK`. An error means that the wait, and the clique, are over.
    pub fn tick(&mut self) -> Result<(), Error> {
        let post = self.post;
        if post.lock().renewed.remove(&self.number) {
            self.waited = Stopwatch::since(Instant::now());
        }
        let waited = self.waited.tick();
        post.check_interrupt()?;
        post.check(&self.wait.call)?;
        let State { first_crash, timeout, .. } = *post.lock();
        let verdict = match first_crash {
            // A rank may exit without a goodbye while slower ones finish the last operation.
            Some(rank) if waited >= NEWS_TIME => Verdict::Gone(rank),
            _ if waited >= timeout => post.inquire(&self.wait),
            _ => return Ok(()),
        };
        Err(post.declare(verdict, &self.wait.call))
    }
}

impl Drop for Vigil<'_> {
    fn drop(&mut self) {
        let mut state = self.post.lock();
        state.waits.remove(&self.number);
        state.renewed.remove(&self.number);
    }
}

impl Post {
    /// Keeps the other ranks' waits in `call` from timing out.
    pub fn tell_at_work(&self, call: &str) {
        self.change(|state| state.send_to_all(&Frame::AtWork(call.into())));
    }

    pub fn check_interrupt(&self) -> Result<(), Error> {
        match &self.interrupt {
            Some(interrupt) if interrupt() => Err(self.fail(Error::Interrupted)),
            _ => Ok(()),
        }
    }

    /// Waits for `peer` until `attempt` succeeds. If `patience` ends first, that is no failure.
    pub(super) fn wait_for<T>(
        &self,
        peer: usize,
        call: &dyn Display,
        patience: Option<Duration>,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.check_lineage()?;
        let (since, mut vigil) = (Instant::now(), None);
        loop {
            let left = patience.map_or(TICK, |patience| patience.saturating_sub(since.elapsed()));
            let mut outcome = None;
            let state = self.wait_while(left.min(TICK), |state| {
                outcome = attempt(state);
                while !state.due.is_empty() {
                    // Serving a link can bring the very thing that is awaited.
                    self.publish(state);
                    outcome = outcome.take().or_else(|| attempt(state));
                }
                outcome.is_none() && state.verdict.is_none() && state.peers[peer].is_here()
            });
            let is_here = state.peers[peer].is_here();
            drop(state);
            if outcome.is_some() {
                return Ok(outcome);
            }
            self.check(call)?;
            match patience {
                _ if !is_here => return Err(self.miss(peer, call)),
                Some(_) if left.is_zero() => return Ok(None),
                Some(_) => self.check_interrupt()?,
                None => {
                    vigil.get_or_insert_with(|| Vigil::new(self, since, vec![peer], call)).tick()?
                }
            }
        }
    }

    /// Goes on with `attempt` until the link to `peer`, who is said to be gone, has ended.
    /// The news can come through a third rank, and overtake what `peer` sent before it left.
    pub(super) fn wait_for_last_words<T>(
        &self,
        peer: usize,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut outcome = None;
        let mut state = self.wait_while(FAREWELL_TIME, |state| {
            outcome = attempt(state);
            outcome.is_none() && state.peers[peer].is_here()
        });
        if outcome.is_none() {
            // So that a link which never ends is waited for only once.
            state.peers[peer].link = None;
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::link::Link;
    use crate::post::{Key, Piece};
    use crate::{JoinOptions, frame};

    fn link() -> (Option<Link>, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let ours = socket2::Socket::from(listener.accept().unwrap().0);
        (Some(Link::new(ours.into(), None, false).unwrap()), theirs)
    }

    fn tell(mut stream: &TcpStream, frame: &Frame) {
        let mut bytes = Vec::new();
        frame::append(&mut bytes, frame);
        stream.write_all(&bytes).unwrap();
    }

    #[test]
    fn news_that_a_rank_has_left_does_not_overtake_its_messages() {
        let ((to_root, root), (to_other, other)) = (link(), link());
        let options = JoinOptions::at_root("@unused", "secret", 1, 3).unwrap();
        let post = Post::start(&options, vec![to_root, None, to_other]).unwrap();
        let key = Key { context: "c".into(), name: "n".into() };
        let receive = |from| Ok(post.receive_piece(from, &key, "call", None)?.unwrap().bytes);

        tell(&other, &Frame::Verdict(Verdict::Gone(0)));
        drop(post.wait_while(Duration::from_secs(60), |state| state.verdict.is_none()));
        assert!(post.has_failed());

        let piece = Piece { call: "call".into(), is_last: true, confirm: false, bytes: vec![7] };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(2 * TICK);
                tell(&root, &Frame::Piece(key.clone(), piece));
                tell(&root, &Frame::Goodbye);
            });
            assert_eq!(receive(0), Ok(vec![7]));
        });
        assert_eq!(receive(0), Err(Error::RankGone { rank: 0 }));
        assert_eq!(receive(2), Err(Error::RankGone { rank: 0 }));
        post.leave();
    }
}
