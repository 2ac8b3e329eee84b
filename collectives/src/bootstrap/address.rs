//! Finds the address of a host that the other ranks can reach.
//!
//! Debian maps a host's own name to loopback. Where the name of the rendezvous host resolves like
//! that, ranks listen on every address, and the others connect to that name as they resolve it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use crate::Error;
use crate::options::{JoinOptions, RendezvousHost, RootAddress};

const RESOLVE_PAUSE: Duration = Duration::from_millis(250);

/// Resolves `host:port`. IPv4 comes first, so that all ranks prefer the same address.
pub(super) fn resolve(address: &str) -> io::Result<SocketAddr> {
    let preferred = address.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
    preferred.ok_or(io::ErrorKind::NotFound.into())
}

/// Where a listener must bind to be reached by those who connect to `address`.
pub(super) fn bind_address(
    address: &str,
    options: &JoinOptions,
    deadline: Instant,
) -> Result<SocketAddr, Error> {
    let resolved = resolve_until(address, options, deadline)?;
    let is_literal = address.parse::<SocketAddr>().is_ok() || address.starts_with("localhost:");
    let is_own_name = resolved.ip().is_loopback() && !is_literal;
    if is_own_name {
        return Ok(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), resolved.port()));
    }
    Ok(resolved)
}

/// Where to connect to reach a rank whose listener is bound to `bound`.
pub(super) fn connect_address(bound: SocketAddr, host: &RendezvousHost) -> io::Result<SocketAddr> {
    let mut address = bound;
    if bound.ip().is_unspecified() {
        address.set_ip(resolve(&host_and_port(host))?.ip());
    }
    Ok(address)
}

/// The address that rank 0 listens on: the one on its route to the rendezvous host.
pub(super) fn root_ip(options: &JoinOptions, deadline: Instant) -> Result<IpAddr, Error> {
    if let Some(address) = options.address {
        return Ok(address);
    }
    let host = bind_address(&host_and_port(&options.host), options, deadline)?;
    if host.ip().is_loopback() || host.ip().is_unspecified() {
        return Ok(host.ip());
    }
    source_ip_towards(host).map_err(|error| {
        Error::host("find a route to the clique's host")(format!("{host}: {error}"))
    })
}

/// Keeps trying until `deadline`, since the name of a new container may be published late.
fn resolve_until(
    address: &str,
    options: &JoinOptions,
    deadline: Instant,
) -> Result<SocketAddr, Error> {
    loop {
        options.check_interrupt()?;
        match resolve(address) {
            Ok(resolved) => return Ok(resolved),
            Err(_) if Instant::now() < deadline => std::thread::sleep(RESOLVE_PAUSE),
            Err(error) => {
                return Err(Error::host("find the clique's host")(format!("{address}: {error}")));
            }
        }
    }
}

fn source_ip_towards(host: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = match host {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let probe = UdpSocket::bind((any, 0))?;
    // Connecting a UDP socket picks the route, and sends nothing.
    probe.connect(host)?;
    Ok(probe.local_addr()?.ip())
}

fn host_and_port(host: &RendezvousHost) -> String {
    match host {
        RendezvousHost::Service { client, .. } => client.address(),
        RendezvousHost::Root(RootAddress::Tcp(address)) => address.clone(),
        // The callers use only the IP address.
        RendezvousHost::Root(RootAddress::Local(_)) => "127.0.0.1:1".into(),
    }
}
