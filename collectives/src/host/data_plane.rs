//! The data plane: the links that carry tensors, driven by the thread that makes the call.
//!
//! This is the hot path. A step that does not have to sleep takes no lock and allocates nothing.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::channel::{Channel, Merge, Step};
use super::spin::{SpinPolicy, Spinner};
use crate::Error;
use crate::control::{ControlPlane, Failure, TICK, Watchdog};
use crate::link::{Closed, Interest, Link};
use crate::options::Transport;
use crate::tensor::Call;

/// How far sending may run ahead of receiving. Data that queues up any longer leaves the cache.
const MAX_LEAD_BYTES: usize = 1 << 20;

pub(crate) struct DataPlane {
    /// By rank, with `None` for this rank itself.
    links: Vec<Option<Link>>,
    control: Arc<ControlPlane>,
    spin_policy: SpinPolicy,
}

impl DataPlane {
    pub fn new(
        links: Vec<Option<Link>>,
        control: Arc<ControlPlane>,
        mut spin_policy: SpinPolicy,
    ) -> Self {
        let has_tcp = links.iter().flatten().any(|link| link.transport() == Transport::Tcp);
        if has_tcp && spin_policy == SpinPolicy::Yield {
            spin_policy = SpinPolicy::YieldOnce;
        }
        Self { links, control, spin_policy }
    }

    pub fn transport_to(&self, rank: usize) -> Option<Transport> {
        let link = self.links.get(rank)?.as_ref()?;
        Some(link.transport())
    }

    /// The channel on which to carry out `call`.
    pub fn channel(&mut self, call: Call) -> impl Channel {
        let Self { links, control, spin_policy } = self;
        LinkChannel { links, control, spin_policy: *spin_policy, call }
    }
}

/// A step, and how far it has come.
struct RunningStep<'a> {
    /// Its `expected_header` is cleared once that header has arrived and fits.
    step: Step<'a>,
    /// The part of the header that is still to be sent.
    unsent_header: &'a [u8],
    /// The bytes of data to send in all, without the header.
    body_bytes: usize,
    sent: usize,
    received: usize,
    /// Whether sending must stay within `MAX_LEAD_BYTES` of receiving.
    limits_lead: bool,
}

impl RunningStep<'_> {
    #[inline]
    fn has_unsent(&self) -> bool {
        !self.unsent_header.is_empty() || self.sent < self.body_bytes
    }

    /// The rank to send to, if something may be sent at this point.
    #[inline]
    fn may_send_to(&self) -> Option<usize> {
        let is_far_ahead = self.limits_lead
            && self.received < self.step.into.len()
            && self.sent >= self.received + MAX_LEAD_BYTES;
        if self.has_unsent() && !is_far_ahead { self.step.to } else { None }
    }

    /// How much of `into` may be written. If `into` is also what is sent, only the sent part may.
    #[inline]
    fn writable_bytes(&self) -> usize {
        let sends_from_into = self.step.to.is_some() && self.step.outgoing.is_none();
        if sends_from_into { self.sent } else { self.step.into.len() }
    }

    /// Whether another byte may be written, or another element when merging.
    #[inline]
    fn has_room(&self) -> bool {
        let unit = self.step.merge.map_or(1, |merge| merge.reducer.data_type.bytes());
        self.received + unit <= self.writable_bytes()
    }

    /// The rank to receive from, if something may be received at this point.
    #[inline]
    fn may_receive_from(&self) -> Option<usize> {
        if self.step.expected_header.is_some() || self.has_room() { self.step.from } else { None }
    }

    #[inline]
    fn is_done(&self) -> bool {
        let Step { to, from, into, expected_header, .. } = &self.step;
        let has_received_all = expected_header.is_none() && self.received == into.len();
        (to.is_none() || !self.has_unsent()) && (from.is_none() || has_received_all)
    }
}

/// The data plane during one call.
struct LinkChannel<'a> {
    links: &'a mut [Option<Link>],
    control: &'a ControlPlane,
    spin_policy: SpinPolicy,
    call: Call,
}

impl Channel for LinkChannel<'_> {
    fn rank(&self) -> usize {
        self.control.rank
    }

    fn size(&self) -> usize {
        self.control.size
    }

    fn call(&self) -> Call {
        self.call
    }

    fn step(&mut self, step: Step<'_>) -> Result<(), Error> {
        let header = step.header.map(Call::to_header);
        // In a send-receive with two different ranks, neither half may wait for the other.
        let is_collective = self.call.partner().is_none();
        let limits_lead = step.from.is_some() && (step.to == step.from || is_collective);
        let mut running = RunningStep {
            unsent_header: header.as_ref().map_or(&[], |header| header),
            body_bytes: step.outgoing.unwrap_or(step.into).len(),
            sent: 0,
            received: 0,
            limits_lead,
            step,
        };
        let mut spinner = Spinner::new(self.spin_policy);
        let mut watchdog = None;
        loop {
            let mut has_moved = false;
            let to = running.may_send_to();
            if let Some(to) = to {
                has_moved |= self.send_some(to, &mut running)?;
            }
            let from = running.may_receive_from();
            if let Some(from) = from {
                has_moved |= self.receive_some(from, &mut running)?;
            }
            if let Some(to) = to {
                self.link(to).wake_peer();
            }
            if let Some(from) = from {
                self.link(from).wake_peer();
            }

            if running.is_done() {
                return Ok(());
            }
            if has_moved {
                spinner = Spinner::new(self.spin_policy);
                watchdog = None;
            } else if let Some(since) = spinner.spin() {
                self.sleep(to, from, since, &mut watchdog)?;
            }
        }
    }
}

impl<'a> LinkChannel<'a> {
    #[inline]
    fn link(&mut self, peer: usize) -> &mut Link {
        self.links[peer].as_mut().expect("no step is with this rank itself")
    }

    /// Sends what the link takes, and says whether that was anything.
    #[inline(always)]
    fn send_some(&mut self, to: usize, running: &mut RunningStep<'_>) -> Result<bool, Error> {
        let header = running.unsent_header;
        let body = &running.step.outgoing.unwrap_or(running.step.into)[running.sent..];
        let bytes = self.link(to).send(header, body).map_err(|Closed| self.fail_for_closed(to))?;
        let header_bytes = bytes.min(header.len());
        running.unsent_header = &header[header_bytes..];
        running.sent += bytes - header_bytes;
        Ok(bytes > 0)
    }

    /// Receives what has arrived, and says whether that was anything.
    #[inline(always)]
    fn receive_some(&mut self, from: usize, running: &mut RunningStep<'_>) -> Result<bool, Error> {
        let mut has_moved = false;
        if let Some(call) = running.step.expected_header {
            if !self.receive_header(from, call)? {
                return Ok(false);
            }
            running.step.expected_header = None;
            has_moved = true;
        }
        if running.has_room() {
            let writable = running.writable_bytes();
            let into = &mut running.step.into[..writable];
            let bytes = self.receive_body(from, into, running.received, running.step.merge)?;
            running.received += bytes;
            has_moved |= bytes > 0;
        }
        Ok(has_moved)
    }

    /// Takes the peer's header if it has arrived, and says whether it has. A header that does not
    /// fit `own_call` ends the clique.
    #[inline]
    fn receive_header(&mut self, from: usize, own_call: Call) -> Result<bool, Error> {
        let Ok(arrived) = self.link(from).peek(Call::HEADER_BYTES) else {
            return Err(self.fail_for_closed(from));
        };
        let Some(&header) = arrived.first_chunk() else { return Ok(false) };
        self.link(from).consume(Call::HEADER_BYTES);
        // The ranks of a collective send equal headers, which need no parsing.
        if own_call.partner().is_none() && header == own_call.to_header() {
            return Ok(true);
        }
        let failure = match Call::from_header(header) {
            Some(theirs) if own_call.fits(&theirs) => return Ok(true),
            Some(theirs) => Failure::mismatch(self.control.rank, own_call, from, theirs),
            None => Failure::Garbled(from),
        };
        Err(self.control.declare(failure, &own_call))
    }

    /// Copies or merges what has arrived to `into[start..]`, and says how many bytes that was.
    #[inline]
    fn receive_body(
        &mut self,
        from: usize,
        into: &mut [u8],
        start: usize,
        merge: Option<Merge<'_>>,
    ) -> Result<usize, Error> {
        let size = self.control.size;
        let link = self.link(from);
        let into = &mut into[start..];
        let Some(Merge { reducer, own, counts }) = merge else {
            return link.receive(into).map_err(|Closed| self.fail_for_closed(from));
        };
        let unit = reducer.data_type.bytes();
        let Ok(arrived) = link.peek(unit) else { return Err(self.fail_for_closed(from)) };
        // The mask rounds down to whole elements, since every element's size is a power of two.
        let bytes = arrived.len().min(into.len()) & !(unit - 1);
        if bytes > 0 {
            let into = &mut into[..bytes];
            let own = own.map(|own| &own[start..][..bytes]);
            reducer.combine(into, own, &arrived[..bytes], counts);
            if counts.own + counts.theirs == size {
                reducer.finish(into, size);
            }
            link.consume(bytes);
        }
        Ok(bytes)
    }

    /// Sleeps until there is room to send `to` a rank or data has come `from` one, or for a tick.
    /// A wait that has lasted a tick `since` its start gets a watchdog.
    #[cold]
    fn sleep(
        &mut self,
        to: Option<usize>,
        from: Option<usize>,
        since: Instant,
        watchdog: &mut Option<Watchdog<'a>>,
    ) -> Result<(), Error> {
        let mut peers = Vec::with_capacity(2);
        peers.extend(to);
        if from != to {
            peers.extend(from);
        }
        let interest = |peer| Interest { data: from == Some(peer), room: to == Some(peer) };

        let mut has_event = [false; 2];
        let must_wait = peers.iter().all(|&peer| self.link(peer).arm(interest(peer)));
        if must_wait {
            has_event = self.poll_sockets(&peers, interest);
        }
        for (&peer, has_event) in peers.iter().zip(has_event) {
            self.link(peer).disarm(has_event);
        }

        // After an event the links are read first. They may have the data that finishes the step,
        // or tell more than the failure that the watchdog would report.
        if has_event.contains(&true) || since.elapsed() < TICK {
            return Ok(());
        }
        watchdog.get_or_insert_with(|| Watchdog::new(self.control, since, peers, &self.call)).tick()
    }

    /// Polls the sockets of up to two `peers` for a tick, and says which of them had an event.
    fn poll_sockets(&self, peers: &[usize], interest: impl Fn(usize) -> Interest) -> [bool; 2] {
        let mut sockets = Vec::with_capacity(2);
        for &peer in peers {
            if let Some(link) = &self.links[peer] {
                sockets.push(PollFd::new(link.socket().as_fd(), poll_flags(link, interest(peer))));
            }
        }
        // A signal only ends the sleep early.
        let _ = poll(&mut sockets, PollTimeout::from(TICK.as_millis() as u16));
        let mut has_event = [false; 2];
        for (index, socket) in sockets.iter().enumerate() {
            has_event[index] = socket.any() != Some(false);
        }
        has_event
    }

    fn fail_for_closed(&self, peer: usize) -> Error {
        self.control.fail_for_closed_link(peer, &self.call)
    }
}

fn poll_flags(link: &Link, interest: Interest) -> PollFlags {
    // A peer announces both data and room in shared memory by sending a byte.
    if link.transport() == Transport::Shm {
        return PollFlags::POLLIN;
    }
    let mut flags = PollFlags::empty();
    flags.set(PollFlags::POLLIN, interest.data);
    flags.set(PollFlags::POLLOUT, interest.room);
    flags
}
