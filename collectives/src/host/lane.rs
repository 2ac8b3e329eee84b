//! The links that carry tensors, driven by the thread that makes the call.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::channel::{Channel, Merge, Step};
use super::pace::{Pace, Patience};
use crate::link::{Closed, Interest, Link};
use crate::post::{Post, TICK, Verdict, Vigil};
use crate::tensor::Call;
use crate::{Error, Transport};

/// How far sending may run ahead of receiving. Data that queues up any longer leaves the cache.
const LEAD_BYTES: usize = 1 << 20;

pub(crate) struct Lane {
    /// By rank, with none for this rank itself.
    links: Vec<Option<Link>>,
    post: Arc<Post>,
    pace: Pace,
}

impl Lane {
    pub fn new(links: Vec<Option<Link>>, post: Arc<Post>, pace: Pace) -> Self {
        let has_tcp = links.iter().flatten().any(|link| link.transport() == Transport::Tcp);
        Self {
            links,
            post,
            pace: if has_tcp && pace == Pace::Crowded { Pace::CrowdedTcp } else { pace },
        }
    }

    pub fn transport_to(&self, rank: usize) -> Option<Transport> {
        Some(self.links.get(rank)?.as_ref()?.transport())
    }

    pub fn during(&mut self, call: Call) -> impl Channel {
        Turn { links: &mut self.links, post: &self.post, pace: self.pace, call }
    }
}

struct Turn<'a> {
    links: &'a mut [Option<Link>],
    post: &'a Post,
    pace: Pace,
    call: Call,
}

impl Channel for Turn<'_> {
    fn rank(&self) -> usize {
        self.post.rank
    }

    fn size(&self) -> usize {
        self.post.size
    }

    fn call(&self) -> Call {
        self.call
    }

    fn step(&mut self, step: Step<'_>) -> Result<(), Error> {
        let Step { to, outgoing, from, into, merge, told, expected } = step;
        let head = told.map(Call::to_header);
        let head = head.as_ref().map_or(&[][..], |head| head);
        let (body_bytes, mut unchecked) = (outgoing.unwrap_or(into).len(), expected);
        // A send and a receive with two other ranks must not wait for each other.
        let is_in_step = from.is_some() && (to == from || self.call.partner().is_none());
        let (mut head_sent, mut sent, mut received) = (0, 0, 0);
        let (mut patience, mut vigil) = (Patience::new(self.pace), None);
        loop {
            let mut moved = 0;
            let is_far_ahead = is_in_step && received < into.len() && sent >= received + LEAD_BYTES;
            let sending =
                to.filter(|_| head_sent + sent < head.len() + body_bytes && !is_far_ahead);
            if let Some(to) = sending {
                let body = &outgoing.unwrap_or(into)[sent..];
                moved =
                    self.link(to).send(&head[head_sent..], body).map_err(|Closed| self.miss(to))?;
                let of_head = moved.min(head.len() - head_sent);
                (head_sent, sent) = (head_sent + of_head, sent + moved - of_head);
            }
            let room = if to.is_some() && outgoing.is_none() { sent } else { into.len() };
            let unit = merge.map_or(1, |merge| merge.reducer.data_type.bytes());
            let receiving = from.filter(|_| unchecked.is_some() || received + unit <= room);
            if let Some(from) = receiving {
                if let Some(call) = unchecked
                    && self.take_header(from, call)?
                {
                    (unchecked, moved) = (None, moved + 1);
                }
                if unchecked.is_none() && received + unit <= room {
                    let bytes = self.take_body(from, &mut into[..room], received, merge)?;
                    (received, moved) = (received + bytes, moved + bytes);
                }
            }
            sending.into_iter().chain(receiving).for_each(|peer| self.link(peer).wake_peer());

            let all_sent = to.is_none() || head_sent + sent == head.len() + body_bytes;
            if all_sent && (from.is_none() || unchecked.is_none() && received == into.len()) {
                return Ok(());
            } else if moved > 0 {
                (patience, vigil) = (Patience::new(self.pace), None);
            } else if let Some(since) = patience.spin() {
                self.sleep(sending, receiving, since, &mut vigil)?;
            }
        }
    }
}

impl<'a> Turn<'a> {
    #[inline]
    fn link(&mut self, peer: usize) -> &mut Link {
        self.links[peer].as_mut().expect("no step is with this rank itself")
    }

    #[inline]
    fn take_header(&mut self, from: usize, own: Call) -> Result<bool, Error> {
        let header = match self.link(from).peek(Call::HEADER_BYTES).map(<[u8]>::first_chunk) {
            Ok(Some(&header)) => header,
            Ok(None) => return Ok(false),
            Err(Closed) => return Err(self.miss(from)),
        };
        self.link(from).consume(Call::HEADER_BYTES);
        if own.partner().is_none() && header == own.to_header() {
            return Ok(true);
        }
        let verdict = match Call::from_header(header) {
            Some(theirs) if own.fits(&theirs) => return Ok(true),
            Some(theirs) => Verdict::mismatch(self.post.rank, own, from, theirs),
            None => Verdict::Garbled(from),
        };
        Err(self.post.declare(verdict, &own))
    }

    /// Takes what has arrived for `into` from `start` on, and says how many bytes.
    #[inline]
    fn take_body(
        &mut self,
        from: usize,
        into: &mut [u8],
        start: usize,
        merge: Option<Merge<'_>>,
    ) -> Result<usize, Error> {
        let (size, link, into) = (self.post.size, self.link(from), &mut into[start..]);
        let Some(Merge { reducer, own, shares }) = merge else {
            return link.receive(into).map_err(|Closed| self.miss(from));
        };
        let unit = reducer.data_type.bytes();
        let Ok(arrived) = link.peek(unit) else { return Err(self.miss(from)) };
        // Every element's size is a power of two.
        let bytes = arrived.len().min(into.len()) & !(unit - 1);
        if bytes > 0 {
            let (into, own) = (&mut into[..bytes], own.map(|own| &own[start..][..bytes]));
            reducer.combine(into, own, &arrived[..bytes], shares);
            if shares.own + shares.theirs == size {
                reducer.finish(into, size);
            }
            link.consume(bytes);
        }
        Ok(bytes)
    }

    /// Sleeps until a link can move, or for a tick.
    #[cold]
    fn sleep(
        &mut self,
        to: Option<usize>,
        from: Option<usize>,
        since: Instant,
        vigil: &mut Option<Vigil<'a>>,
    ) -> Result<(), Error> {
        let peers: Vec<usize> = to.into_iter().chain(from.filter(|_| from != to)).collect();
        let interest = |peer| Interest { data: from == Some(peer), room: to == Some(peer) };
        let mut polled = [false; 2];
        if peers.iter().all(|&peer| self.link(peer).arm(interest(peer))) {
            let links = peers.iter().filter_map(|&peer| Some((peer, self.links[peer].as_ref()?)));
            let mut sockets: Vec<PollFd> = links
                .map(|(peer, link)| {
                    let mut flags = PollFlags::empty();
                    flags.set(
                        PollFlags::POLLIN,
                        from == Some(peer) || link.transport() == Transport::Shm,
                    );
                    flags.set(
                        PollFlags::POLLOUT,
                        to == Some(peer) && link.transport() == Transport::Tcp,
                    );
                    PollFd::new(link.socket().as_fd(), flags)
                })
                .collect();
            // A signal only ends the sleep early.
            let _ = poll(&mut sockets, PollTimeout::from(TICK.as_millis() as u16));
            polled
                .iter_mut()
                .zip(&sockets)
                .for_each(|(polled, socket)| *polled = socket.any() != Some(false));
        }
        peers.iter().zip(polled).for_each(|(&peer, polled)| self.link(peer).disarm(polled));
        // What woke this rank may be the very data that lets it finish, or tells more than a verdict.
        if polled.contains(&true) || since.elapsed() < TICK {
            return Ok(());
        }
        vigil.get_or_insert_with(|| Vigil::new(self.post, since, peers, &self.call)).tick()
    }

    fn miss(&self, peer: usize) -> Error {
        self.post.miss(peer, &self.call)
    }
}
