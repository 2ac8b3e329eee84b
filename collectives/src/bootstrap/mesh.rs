//! Links every member to every other, over shared memory where they can and else over TCP.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tightknit_client::env;

use super::invitation::Invitation;
use super::listener::{Connection, ListenAddress, Listener, MAX_GREETING_BYTES};
use super::peer_info::PeerInfo;
use super::token::secrets_match;
use super::{address, stream};
use crate::Error;
use crate::control::TICK;
use crate::link::{Link, Socket, create_memory};
use crate::options::{JoinOptions, Transport};

/// The longest that one step of connecting takes, plus `STEP_TIME_PER_RANK` for each rank. All
/// members have just answered the rendezvous, so one that takes longer has died.
const MAX_STEP_TIME: Duration = Duration::from_secs(20);
const STEP_TIME_PER_RANK: Duration = Duration::from_millis(50);
/// The time that each step has, however short the clique's timeout is.
const MIN_STEP_TIME: Duration = Duration::from_secs(2);
const MAX_ROSTER_BYTES: usize = 64 << 20;

/// The numbers of the planes in `Purpose::Link`.
const DATA_PLANE: usize = 0;
const CONTROL_PLANE: usize = 1;

/// The first frame on a connection between members. Its serde names are fixed.
#[derive(Serialize, Deserialize)]
struct Greeting {
    /// The invitation's key.
    key: String,
    rank: usize,
    #[serde(rename = "errand")]
    purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
enum Purpose {
    /// To rank 0, which replies with the `Roster`.
    #[serde(rename = "RollCall")]
    Register(PeerInfo),
    /// The connection becomes a link of the plane with this number.
    #[serde(rename = "Lane")]
    Link(usize),
}

/// Every rank's `PeerInfo`, or the first rank that sent none.
type Roster = Result<Vec<PeerInfo>, usize>;

/// This rank's links. Each list is by rank, with no link to this rank itself.
pub(crate) struct Mesh {
    pub peers: Vec<PeerInfo>,
    pub data_links: Vec<Option<Link>>,
    pub control_links: Vec<Option<Link>>,
}

impl Mesh {
    /// `root_listener` is the listener that the invitation names, which only rank 0 has.
    pub(super) fn connect(
        options: &JoinOptions,
        invitation: &Invitation,
        root_listener: Option<Listener>,
    ) -> Result<Self, Error> {
        let max_step_time = MAX_STEP_TIME + STEP_TIME_PER_RANK * options.size as u32;
        let step_time = options.timeout.clamp(MIN_STEP_TIME, max_step_time);
        let connector = Connector { options, invitation, step_time };

        let (mut listener, peers) = match root_listener {
            Some(mut listener) => {
                let peers = connector.collect_and_send_roster(&mut listener)?;
                (listener, peers)
            }
            None => connector.register_with_root()?,
        };
        let no_links = || (0..options.size).map(|_| None).collect();
        let mut mesh = Self { peers, data_links: no_links(), control_links: no_links() };
        connector.link_to_lower_ranks(&mut mesh)?;
        connector.accept_higher_ranks(&mut mesh, &mut listener)?;
        Ok(mesh)
    }

    fn is_linked_to(&self, rank: usize) -> bool {
        self.data_links[rank].is_some() && self.control_links[rank].is_some()
    }
}

struct Connector<'a> {
    options: &'a JoinOptions,
    invitation: &'a Invitation,
    step_time: Duration,
}

impl Connector<'_> {
    /// Rank 0's side of the exchange of `PeerInfo`.
    fn collect_and_send_roster(&self, listener: &mut Listener) -> Result<Vec<PeerInfo>, Error> {
        let deadline = self.step_deadline();
        let mut sockets = Vec::new();
        let mut peers = vec![None; self.options.size];
        peers[0] = Some(PeerInfo::of_this_rank(self.options, listener.address()));
        while peers.iter().any(Option::is_none) && Instant::now() < deadline {
            for Connection { socket, greeting, .. } in self.poll_higher_ranks(listener)? {
                if let Purpose::Register(info) = greeting.purpose {
                    peers[greeting.rank] = Some(info);
                    sockets.push(socket);
                }
            }
        }

        let roster: Roster =
            peers.into_iter().enumerate().map(|(rank, info)| info.ok_or(rank)).collect();
        let deadline = self.step_deadline();
        for socket in sockets {
            // A rank that does not get the roster is blamed later, when it does not connect.
            let _ = stream::send_frame(&socket, &roster, None, deadline);
        }
        roster.map_err(|rank| Error::RankStalled { rank })
    }

    /// Any other rank's side of the exchange. Returns the listener that it opens, and the roster.
    fn register_with_root(&self) -> Result<(Listener, Vec<PeerInfo>), Error> {
        let (socket, _) = self.connect(0, &self.invitation.root)?;
        let listener = Listener::for_ranks(self.options.transport, || Ok(self.own_ip(&socket)))?;
        let info = PeerInfo::of_this_rank(self.options, listener.address());
        let greeting = self.greeting(Purpose::Register(info));

        // This deadline is later than rank 0's, because rank 0 can name the rank that is missing.
        let deadline = self.step_deadline() + MIN_STEP_TIME;
        let blame_root = |error| connection_error(0, &error);
        stream::send_frame(&socket, &greeting, None, deadline).map_err(blame_root)?;
        // Each rank's part of the roster has fitted in a greeting.
        let max_bytes = MAX_ROSTER_BYTES.min(self.options.size * MAX_GREETING_BYTES);
        let roster: Roster =
            stream::receive_frame(&socket, max_bytes, deadline).map_err(blame_root)?;
        match roster {
            Ok(peers) if peers.len() == self.options.size => Ok((listener, peers)),
            Ok(_) => Err(Error::Garbled { rank: 0 }),
            Err(rank) => Err(Error::RankStalled { rank }),
        }
    }

    /// The address to listen on: the configured one, or else the one on the route to rank 0. A rank
    /// that shares rank 0's host takes rank 0's address.
    fn own_ip(&self, to_root: &Socket) -> IpAddr {
        if let Some(configured) = self.options.address {
            return configured;
        }
        if let Ok(local) = to_root.local_addr()
            && let Some(local) = local.as_socket()
            && !local.ip().is_loopback()
        {
            return local.ip();
        }
        match self.invitation.root.tcp {
            Some(root) => root.ip(),
            None => Ipv4Addr::LOCALHOST.into(),
        }
    }

    fn link_to_lower_ranks(&self, mesh: &mut Mesh) -> Result<(), Error> {
        for rank in 0..self.options.rank {
            let address = &mesh.peers[rank].listener;
            mesh.data_links[rank] = Some(self.link_to(rank, address, DATA_PLANE)?);
            mesh.control_links[rank] = Some(self.link_to(rank, address, CONTROL_PLANE)?);
        }
        Ok(())
    }

    /// Waits for no answer, so that no rank holds up another.
    fn link_to(&self, rank: usize, address: &ListenAddress, plane: usize) -> Result<Link, Error> {
        let (socket, transport) = self.connect(rank, address)?;
        let memory = if transport == Transport::Shm { Some(create_memory()?) } else { None };
        let greeting = self.greeting(Purpose::Link(plane));
        stream::send_frame(&socket, &greeting, memory.as_ref(), self.step_deadline())
            .map_err(|error| connection_error(rank, &error))?;
        Link::new(socket, memory.as_ref(), true)
    }

    fn accept_higher_ranks(&self, mesh: &mut Mesh, listener: &mut Listener) -> Result<(), Error> {
        let deadline = self.step_deadline();
        while let Some(missing) = self.higher_ranks().find(|&rank| !mesh.is_linked_to(rank)) {
            if Instant::now() >= deadline {
                return Err(Error::RankStalled { rank: missing });
            }
            for Connection { socket, greeting, file } in self.poll_higher_ranks(listener)? {
                let links = match greeting.purpose {
                    Purpose::Link(DATA_PLANE) => &mut mesh.data_links,
                    Purpose::Link(CONTROL_PLANE) => &mut mesh.control_links,
                    _ => continue,
                };
                links[greeting.rank] = Some(Link::new(socket, file.as_ref(), false)?);
            }
        }
        Ok(())
    }

    /// The new connections that show the key and come from a higher rank. The others are dropped.
    fn poll_higher_ranks(
        &self,
        listener: &mut Listener,
    ) -> Result<Vec<Connection<Greeting>>, Error> {
        self.options.check_interrupt()?;
        let mut connections =
            listener.poll::<Greeting>(TICK).map_err(Error::host("accept the other ranks"))?;
        connections.retain(|Connection { greeting, .. }| {
            secrets_match(&greeting.key, &self.invitation.key)
                && self.higher_ranks().contains(&greeting.rank)
        });
        Ok(connections)
    }

    /// Connects to the Unix socket of `rank` if that is allowed and in reach, and else over TCP.
    fn connect(&self, rank: usize, address: &ListenAddress) -> Result<(Socket, Transport), Error> {
        let mut problem = "it asked for another transport; ask for the same on every rank";
        if let Some(name) = &address.local
            && self.allows(Transport::Shm)
        {
            match stream::connect_local(name, self.step_deadline()) {
                Ok(socket) => return Ok((socket, Transport::Shm)),
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    problem = "it has exited, or is on another host or in another network \
                               namespace, where shared memory cannot reach";
                }
                Err(error) => return Err(connection_error(rank, &error)),
            }
        }
        if let Some(tcp) = address.tcp
            && self.allows(Transport::Tcp)
        {
            return Ok((self.connect_tcp(rank, tcp)?, Transport::Tcp));
        }
        Err(Error::Unreachable { rank, problem: problem.into() })
    }

    fn connect_tcp(&self, rank: usize, bound: SocketAddr) -> Result<Socket, Error> {
        let deadline = self.step_deadline();
        let unreachable = |error| {
            let problem = format!(
                "{bound}: {error}; it has exited, a firewall is in the way, or it needs {} set to \
                 an address that the others can reach",
                env::ADDRESS
            );
            Error::Unreachable { rank, problem }
        };
        let address = address::connect_address(bound, &self.options.host).map_err(unreachable)?;
        stream::connect_tcp(address, deadline).map_err(unreachable)
    }

    /// Whether this rank's links may use `transport`. Asking for NCCL leaves that choice open.
    fn allows(&self, transport: Transport) -> bool {
        match self.options.transport {
            None | Some(Transport::Nccl) => true,
            Some(wanted) => wanted == transport,
        }
    }

    fn higher_ranks(&self) -> std::ops::Range<usize> {
        self.options.rank + 1..self.options.size
    }

    fn greeting(&self, purpose: Purpose) -> Greeting {
        Greeting { key: self.invitation.key.clone(), rank: self.options.rank, purpose }
    }

    fn step_deadline(&self) -> Instant {
        Instant::now() + self.step_time
    }
}

/// Blames `rank` for an error on a connection to it.
fn connection_error(rank: usize, error: &io::Error) -> Error {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => Error::RankStalled { rank },
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Error::RankGone { rank },
        _ => Error::Unreachable { rank, problem: error.to_string() },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_keeps_its_released_form() {
        let greeting = Greeting { key: "x".into(), rank: 1, purpose: Purpose::Link(DATA_PLANE) };
        let released = b"\x83\xA3key\xA1x\xA4rank\x01\xA6errand\x81\xA4Lane\x00";
        assert_eq!(rmp_serde::to_vec_named(&greeting).unwrap(), released);
    }
}
