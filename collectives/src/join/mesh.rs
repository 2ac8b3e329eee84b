//! Links every member to every other, over shared memory where they can and else over TCP.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tightknit_client::{Offer, env};

use super::card::Card;
use super::door::{self, Address, Door, Visit};
use super::{random_token, route};
use crate::link::{Link, Socket, create_memory};
use crate::post::TICK;
use crate::{Error, JoinOptions, NcclId, Transport};

/// Rises whenever ranks of two versions could not understand each other.
const PROTOCOL: &str = "1";
/// All members have just answered the rendezvous, so one that takes longer than this has died.
const ARRIVAL_TIME: Duration = Duration::from_secs(20);
const ARRIVAL_TIME_A_RANK: Duration = Duration::from_millis(50);
/// The time to connect that a clique has, however short its timeout.
const MIN_ARRIVAL_TIME: Duration = Duration::from_secs(2);
const MAX_ROSTER_BYTES: usize = 64 << 20;

/// Rank 0's offer.
pub(crate) struct Invitation {
    /// What a caller at any member's door must show.
    key: String,
    door: Address,
    pub nccl_id: Option<NcclId>,
}

impl Invitation {
    pub fn new(door: Address, nccl_id: Option<NcclId>) -> Result<Self, Error> {
        Ok(Self { key: random_token()?, door, nccl_id })
    }

    pub fn to_offer(&self) -> Offer {
        let entries = [
            ("protocol", Some(PROTOCOL.into())),
            ("key", Some(self.key.clone())),
            ("local", self.door.local.clone()),
            ("tcp", self.door.tcp.map(|address| address.to_string())),
            ("nccl_id", self.nccl_id.map(|id| hex::encode(id.as_bytes()))),
        ];
        entries.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }

    pub fn from_offer(offer: &Offer) -> Result<Self, Error> {
        let read = || {
            offer.get("protocol").filter(|&protocol| protocol == PROTOCOL)?;
            let tcp = offer.get("tcp").map(|address| address.parse()).transpose().ok()?;
            let nccl_id =
                offer.get("nccl_id").map(|id| NcclId::from_hex(id).ok_or(())).transpose().ok()?;
            let door = Address { local: offer.get("local").cloned(), tcp };
            Some(Self { key: offer.get("key")?.clone(), door, nccl_id })
        };
        read().ok_or_else(|| {
            Error::host("read rank 0's offer")("run the same Tightknit version on every rank")
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    key: String,
    rank: usize,
    errand: Errand,
}

#[derive(Serialize, Deserialize)]
enum Errand {
    RollCall(Card),
    Lane(usize),
}

/// Every card, or the first rank that brought none.
type Roster = Result<Vec<Card>, usize>;

pub(crate) struct Mesh {
    pub cards: Vec<Card>,
    /// For the tensors and for the post: a link for each rank but this one.
    pub lanes: [Vec<Option<Link>>; 2],
}

struct Builder<'a> {
    options: &'a JoinOptions,
    invitation: &'a Invitation,
    arrival_time: Duration,
}

impl Mesh {
    /// Rank 0 passes the door that it offered.
    pub fn connect(
        options: &JoinOptions,
        invitation: &Invitation,
        door: Option<Door>,
    ) -> Result<Self, Error> {
        let longest = ARRIVAL_TIME + ARRIVAL_TIME_A_RANK * options.size as u32;
        let builder = Builder {
            options,
            invitation,
            arrival_time: options.timeout.clamp(MIN_ARRIVAL_TIME, longest),
        };
        let (mut door, cards) = match door {
            Some(mut door) => builder.call_the_roll(&mut door).map(|cards| (door, cards))?,
            None => builder.answer_the_roll()?,
        };
        let lanes = builder.link(&mut door, &cards)?;
        Ok(Self { cards, lanes })
    }
}

impl Builder<'_> {
    fn call_the_roll(&self, door: &mut Door) -> Result<Vec<Card>, Error> {
        let (deadline, mut callers) = (self.deadline(), Vec::new());
        let mut cards = vec![None; self.options.size];
        cards[0] = Some(Card::new(self.options, door.address()));
        while cards.iter().any(Option::is_none) && Instant::now() < deadline {
            for Visit { socket, greeting, .. } in self.visits(door)? {
                if let Errand::RollCall(card) = greeting.errand {
                    cards[greeting.rank] = Some(card);
                    callers.push(socket);
                }
            }
        }
        let roster: Roster =
            cards.into_iter().enumerate().map(|(rank, card)| card.ok_or(rank)).collect();
        let deadline = self.deadline();
        for caller in callers {
            // A rank that cannot be told is missed when it does not dial.
            let _ = door::tell(&caller, &roster, None, deadline);
        }
        roster.map_err(|rank| Error::RankStalled { rank })
    }

    fn answer_the_roll(&self) -> Result<(Door, Vec<Card>), Error> {
        let (socket, _) = self.dial(0, &self.invitation.door)?;
        let on_route = socket.local_addr().ok().and_then(|own| own.as_socket()).map(|own| own.ip());
        let beside_root =
            self.invitation.door.tcp.map_or(IpAddr::from(Ipv4Addr::LOCALHOST), |root| root.ip());
        let ip =
            self.options.address.or(on_route.filter(|ip| !ip.is_loopback())).unwrap_or(beside_root);
        let door = Door::for_ranks(self.options.transport, || Ok(ip))?;
        // Later than rank 0's own deadline, since it can name the rank that is missing.
        let deadline = self.deadline() + MIN_ARRIVAL_TIME;
        let card = Errand::RollCall(Card::new(self.options, door.address()));
        let roster = door::tell(&socket, &self.greeting(card), None, deadline)
            .and_then(|()| door::hear::<Roster>(&socket, MAX_ROSTER_BYTES, deadline));
        match roster.map_err(|error| lost(0, &error))? {
            Ok(cards) if cards.len() == self.options.size => Ok((door, cards)),
            Ok(_) => Err(Error::Garbled { rank: 0 }),
            Err(rank) => Err(Error::RankStalled { rank }),
        }
    }

    /// Dialling waits for no answer, so no rank holds up another.
    fn link(&self, door: &mut Door, cards: &[Card]) -> Result<[Vec<Option<Link>>; 2], Error> {
        let JoinOptions { rank: own, size, .. } = *self.options;
        let mut lanes = [(); 2].map(|()| Vec::from_iter((0..size).map(|_| None)));
        for (rank, card) in cards[..own].iter().enumerate() {
            for (lane, links) in lanes.iter_mut().enumerate() {
                let (socket, transport) = self.dial(rank, &card.door)?;
                let memory = (transport == Transport::Shm).then(create_memory).transpose()?;
                door::tell(
                    &socket,
                    &self.greeting(Errand::Lane(lane)),
                    memory.as_ref(),
                    self.deadline(),
                )
                .map_err(|error| lost(rank, &error))?;
                links[rank] = Some(Link::new(socket, memory.as_ref(), true)?);
            }
        }
        let deadline = self.deadline();
        while let Some(rank) =
            (own + 1..size).find(|&rank| lanes.iter().any(|links| links[rank].is_none()))
        {
            if Instant::now() >= deadline {
                return Err(Error::RankStalled { rank });
            }
            for Visit { socket, greeting, file } in self.visits(door)? {
                if let Errand::Lane(lane @ 0..2) = greeting.errand {
                    lanes[lane][greeting.rank] = Some(Link::new(socket, file.as_ref(), false)?);
                }
            }
        }
        Ok(lanes)
    }

    /// The higher ranks that have called since the last look.
    fn visits(&self, door: &mut Door) -> Result<Vec<Visit<Greeting>>, Error> {
        self.options.check_interrupt()?;
        let mut visits =
            door.poll::<Greeting>(TICK).map_err(Error::host("accept the other ranks"))?;
        visits.retain(|Visit { greeting: Greeting { key, rank, .. }, .. }| {
            bool::from(key.as_bytes().ct_eq(self.invitation.key.as_bytes()))
                && (self.options.rank + 1..self.options.size).contains(rank)
        });
        Ok(visits)
    }

    fn dial(&self, rank: usize, address: &Address) -> Result<(Socket, Transport), Error> {
        let allows = |transport| {
            self.options
                .transport
                .is_none_or(|wanted| wanted == transport || wanted == Transport::Nccl)
        };
        let unreachable = |problem: String| Error::Unreachable { rank, problem };
        let local = address.local.as_ref().filter(|_| allows(Transport::Shm));
        match (local.map(|name| door::dial_local(name, self.deadline())), address.tcp.filter(|_| allows(Transport::Tcp))) {
            (Some(Ok(socket)), _) => Ok((socket, Transport::Shm)),
            (Some(Err(error)), _) if error.kind() != ErrorKind::ConnectionRefused => Err(lost(rank, &error)),
            (_, Some(tcp)) => match route::dial_rank(tcp, &self.options.venue, self.deadline()) {
                Ok(socket) => Ok((socket, Transport::Tcp)),
                Err(error) => Err(unreachable(format!(
                    "{tcp}: {error}; it has exited, a firewall is in the way, or it needs {} set to an \
                     address that the others can reach",
                    env::ADDRESS
                ))),
            },
            (Some(Err(_)), None) => Err(unreachable(
                "it has exited, or is on another host or in another network namespace, where shared memory cannot reach".into(),
            )),
            (None, None) => Err(unreachable("it asked for another transport; ask for the same on every rank".into())),
        }
    }

    fn greeting(&self, errand: Errand) -> Greeting {
        Greeting { key: self.invitation.key.clone(), rank: self.options.rank, errand }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.arrival_time
    }
}

fn lost(rank: usize, error: &io::Error) -> Error {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => Error::RankStalled { rank },
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Error::RankGone { rank },
        _ => Error::Unreachable { rank, problem: error.to_string() },
    }
}
