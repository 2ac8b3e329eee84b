//! Sends and receives the pieces of keyed messages, on the program's threads.

use std::time::{Duration, Instant};

use super::failure::Failure;
use super::frames::{Frame, Key, Piece};
use super::mailbox::{Taken, budget_bytes};
use super::plane::ControlPlane;
use super::state::State;
use super::timing::{GOODBYE_TIME, TICK};
use super::watchdog::Watchdog;
use crate::Error;

impl ControlPlane {
    /// Claims `key` for one operation. `false` means that another operation of this rank has it.
    pub fn claim_key(&self, key: &Key) -> bool {
        self.lock().keys_in_use.insert(key.clone())
    }

    pub fn release_key(&self, key: &Key) {
        if !self.fork_detector.is_forked() {
            self.lock().keys_in_use.remove(key);
        }
    }

    /// Keeps the other ranks' waits in `call` from timing out.
    pub fn send_keep_alive(&self, call: &str) {
        self.update(|state| state.send_to_all(&Frame::KeepAlive(call.into())));
    }

    /// Sends a piece, after waiting until the budget allows it.
    pub fn send_piece(&self, to: usize, key: &Key, piece: &Piece) -> Result<(), Error> {
        self.check(&piece.call)?;
        let frame = Frame::Piece(key.clone(), piece.clone());
        let budget = budget_bytes(self.size);
        let try_send = |state: &mut State| {
            let peer = &mut state.peers[to];
            if !peer.is_connected() || !peer.mailbox.try_spend(key, piece, budget) {
                return None;
            }
            state.send(to, &frame);
            Some(())
        };
        self.wait_for_peer(to, &piece.call, None, try_send)?;
        Ok(())
    }

    /// The next piece under `key` from rank `from`. `None` means that `patience` was given and has
    /// ended.
    pub fn receive_piece(
        &self,
        from: usize,
        key: &Key,
        call: &str,
        patience: Option<Duration>,
    ) -> Result<Option<Piece>, Error> {
        let budget = budget_bytes(self.size);
        let try_take = |state: &mut State| {
            let Taken { piece, reply } = state.peers[from].mailbox.take(key, budget);
            if let Some(reply) = reply {
                state.send(from, &reply);
            }
            piece
        };
        let since = Instant::now();
        let mut outcome = self.wait_for_peer(from, call, patience, try_take);
        if matches!(outcome, Err(Error::RankGone { rank }) if rank == from) {
            let patience_left = patience.map(|patience| patience.saturating_sub(since.elapsed()));
            outcome = self.wait_for_last_frames(from, patience_left, try_take);
        }
        let Some(piece) = outcome? else { return Ok(None) };
        if piece.call != call {
            let failure = Failure::mismatch(self.rank, call, from, piece.call);
            return Err(self.declare(failure, &call));
        }
        Ok(Some(piece))
    }

    /// Waits until `attempt`, which depends on `peer`, succeeds.
    ///
    /// Without `patience` the wait is under the clique's timeout. With `patience` it gives `None`
    /// after that time, and the clique goes on.
    fn wait_for_peer<T>(
        &self,
        peer: usize,
        call: &str,
        patience: Option<Duration>,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.check_not_forked()?;
        let since = Instant::now();
        let mut watchdog = None;
        loop {
            let slice = next_slice(since, patience);
            let mut outcome = None;
            let state = self.wait_while(slice, |state| {
                outcome = self.attempt_and_serve(state, &mut attempt);
                outcome.is_none() && state.failure.is_none() && state.peers[peer].is_connected()
            });
            let is_connected = state.peers[peer].is_connected();
            drop(state);

            if outcome.is_some() {
                return Ok(outcome);
            }
            self.check(&call)?;
            if !is_connected {
                return Err(self.fail_for_closed_link(peer, &call));
            }
            if patience.is_none() {
                let start = || Watchdog::new(self, since, vec![peer], &call);
                watchdog.get_or_insert_with(start).tick()?;
            } else if slice.is_zero() {
                return Ok(None);
            } else {
                self.check_interrupt()?;
            }
        }
    }

    /// Runs `attempt`, and sends the frames that it queued.
    fn attempt_and_serve<T>(
        &self,
        state: &mut State,
        attempt: &mut impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut outcome = attempt(state);
        while !state.ready_peers.is_empty() {
            self.publish(state);
            // Serving a link also reads it, which can bring the frame that is awaited.
            if outcome.is_none() {
                outcome = attempt(state);
            }
        }
        outcome
    }

    /// Repeats `attempt` until the link to `peer`, which is reported gone, has closed. The report
    /// can come through a third rank, and overtake what `peer` sent before it left.
    ///
    /// If `patience` ends first, this gives `None`, and a later call goes on with the wait. A link
    /// that never closes gets `GOODBYE_TIME` over all calls together.
    fn wait_for_last_frames<T>(
        &self,
        peer: usize,
        patience: Option<Duration>,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let since = Instant::now();
        let draining_since = *self.lock().peers[peer].draining_since.get_or_insert(since);
        loop {
            let slice = next_slice(since, patience);
            let mut outcome = None;
            let mut state = self.wait_while(slice, |state| {
                outcome = attempt(state);
                outcome.is_none() && state.peers[peer].is_connected()
            });
            if outcome.is_some() {
                return Ok(outcome);
            }
            if draining_since.elapsed() >= GOODBYE_TIME {
                state.peers[peer].disconnect();
            }
            if !state.peers[peer].is_connected() {
                return Err(Error::RankGone { rank: peer });
            }
            drop(state);

            if slice.is_zero() {
                return Ok(None);
            }
            self.check_interrupt()?;
        }
    }
}

/// How long a wait that began at `since` may sleep next: a `TICK`, or what is left of `patience`.
fn next_slice(since: Instant, patience: Option<Duration>) -> Duration {
    match patience {
        Some(patience) => patience.saturating_sub(since.elapsed()).min(TICK),
        None => TICK,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};
    use std::sync::Arc;

    use super::*;
    use crate::link::Link;
    use crate::{JoinOptions, framing};

    /// Rank 1 of 3, which rank 2 has told that rank 0 is gone. The test plays the other ranks.
    struct Scene {
        control: Arc<ControlPlane>,
        rank_0: TcpStream,
        _rank_2: TcpStream,
    }

    impl Scene {
        fn new(options: &JoinOptions) -> Self {
            let (to_rank_0, rank_0) = link();
            let (to_rank_2, rank_2) = link();
            let links = vec![Some(to_rank_0), None, Some(to_rank_2)];
            let control = crate::control::start(options, links).unwrap();
            send(&rank_2, &Frame::Failure(Failure::Gone(0)));
            drop(control.wait_while(Duration::from_secs(60), |state| state.failure.is_none()));
            assert!(control.has_failed());
            Self { control, rank_0, _rank_2: rank_2 }
        }

        fn receive(&self, from: usize) -> Result<Vec<u8>, Error> {
            let piece = self.control.receive_piece(from, &key(), "call", None)?;
            Ok(piece.unwrap().bytes)
        }

        fn poll_rank_0(&self) -> Result<Option<Vec<u8>>, Error> {
            let piece = self.control.receive_piece(0, &key(), "call", Some(TICK))?;
            Ok(piece.map(|piece| piece.bytes))
        }

        fn let_rank_0_send_and_leave(&self) {
            let bytes = vec![7];
            let piece = Piece { call: "call".into(), is_last: true, confirm: false, bytes };
            send(&self.rank_0, &Frame::Piece(key(), piece));
            send(&self.rank_0, &Frame::Goodbye);
        }
    }

    impl Drop for Scene {
        fn drop(&mut self) {
            self.control.leave();
        }
    }

    fn options() -> JoinOptions {
        JoinOptions::at_root("@unused", "secret", 1, 3).unwrap()
    }

    fn key() -> Key {
        Key { context: "c".into(), name: "n".into() }
    }

    fn link() -> (Link, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let ours = socket2::Socket::from(listener.accept().unwrap().0);
        (Link::new(ours.into(), None, false).unwrap(), theirs)
    }

    fn send(mut stream: &TcpStream, frame: &Frame) {
        stream.write_all(&framing::encode(frame)).unwrap();
    }

    #[test]
    fn news_that_a_rank_has_left_does_not_overtake_its_messages() {
        let scene = Scene::new(&options());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(2 * TICK);
                scene.let_rank_0_send_and_leave();
            });
            assert_eq!(scene.receive(0), Ok(vec![7]));
        });
        assert_eq!(scene.receive(0), Err(Error::RankGone { rank: 0 }));
        assert_eq!(scene.receive(2), Err(Error::RankGone { rank: 0 }));
    }

    #[test]
    fn an_interrupt_ends_the_wait_for_a_ranks_last_messages() {
        let scene = Scene::new(&options().with_interrupt(|| true));
        let start = Instant::now();
        assert_eq!(scene.receive(0), Err(Error::RankGone { rank: 0 }));
        assert!(start.elapsed() < GOODBYE_TIME / 2, "{:?}", start.elapsed());
    }

    #[test]
    fn a_poll_keeps_to_its_patience_and_loses_none_of_a_ranks_last_messages() {
        let scene = Scene::new(&options());
        assert_eq!(scene.poll_rank_0(), Ok(None));
        scene.let_rank_0_send_and_leave();
        assert_eq!(scene.receive(0), Ok(vec![7]));
        assert_eq!(scene.receive(0), Err(Error::RankGone { rank: 0 }));
        assert_eq!(scene.poll_rank_0(), Err(Error::RankGone { rank: 0 }));
    }

    #[test]
    fn polls_do_not_wait_for_ever_for_a_link_that_stays_open() {
        let scene = Scene::new(&options());
        assert_eq!(scene.poll_rank_0(), Ok(None));
        // This stands in for the time that further polls would take.
        *scene.control.lock().peers[0].draining_since.as_mut().unwrap() -= GOODBYE_TIME;
        assert_eq!(scene.poll_rank_0(), Err(Error::RankGone { rank: 0 }));
    }
}
