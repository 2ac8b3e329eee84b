//! Which of a host's addresses the other ranks can reach.
//!
//! Debian maps a host's own name to loopback. So where the rendezvous host's name resolves like
//! that, ranks listen on every address, and the others dial that name as they resolve it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use super::door;
use crate::link::Socket;
use crate::options::Venue;
use crate::{Error, JoinOptions};

const RESOLVE_PAUSE: Duration = Duration::from_millis(250);

fn venue_address(venue: &Venue) -> String {
    match venue {
        Venue::Service { client, .. } => client.address(),
        Venue::Root(address) => address.clone(),
        Venue::LocalRoot(_) => "127.0.0.1:1".into(),
    }
}

/// IPv4 first, so that all ranks prefer the same one.
fn resolve(address: &str) -> io::Result<SocketAddr> {
    address.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound.into())
}

/// Where a listener must be for those who dial `address`. A new container's name may come late.
pub(super) fn listening_address(
    address: &str,
    options: &JoinOptions,
    deadline: Instant,
) -> Result<SocketAddr, Error> {
    let resolved = loop {
        options.check_interrupt()?;
        match resolve(address) {
            Ok(resolved) => break resolved,
            Err(_) if Instant::now() < deadline => std::thread::sleep(RESOLVE_PAUSE),
            Err(error) => {
                return Err(Error::host("find the clique's host")(format!("{address}: {error}")));
            }
        }
    };
    let means_loopback = address.parse::<SocketAddr>().is_ok() || address.starts_with("localhost:");
    let is_own_name = resolved.ip().is_loopback() && !means_loopback;
    Ok(if is_own_name { (Ipv4Addr::UNSPECIFIED, resolved.port()).into() } else { resolved })
}

/// Rank 0's address: the one on its route to the rendezvous host.
pub(super) fn own_address(options: &JoinOptions, deadline: Instant) -> Result<IpAddr, Error> {
    if let Some(address) = options.address {
        return Ok(address);
    }
    let host = listening_address(&venue_address(&options.venue), options, deadline)?;
    if host.ip().is_loopback() || host.ip().is_unspecified() {
        return Ok(host.ip());
    }
    // Connecting a UDP socket picks the route, and sends nothing.
    let any: IpAddr = if host.is_ipv4() { [0; 4].into() } else { [0u16; 8].into() };
    let probe = UdpSocket::bind((any, 0))
        .and_then(|probe| probe.connect(host).and_then(|()| probe.local_addr()));
    probe.map(|own| own.ip()).map_err(|error| {
        Error::host("find a route to the clique's host")(format!("{host}: {error}"))
    })
}

/// Dials a rank's door.
pub(super) fn dial_rank(
    mut address: SocketAddr,
    venue: &Venue,
    deadline: Instant,
) -> io::Result<Socket> {
    if address.ip().is_unspecified() {
        address.set_ip(resolve(&venue_address(venue))?.ip());
    }
    door::dial_tcp(address, deadline)
}

pub(super) fn dial_named(address: &str, deadline: Instant) -> io::Result<Socket> {
    door::dial_tcp(resolve(address)?, deadline)
}
