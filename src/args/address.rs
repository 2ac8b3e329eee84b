//! The parser of an address to listen on.

use std::net::{SocketAddr, ToSocketAddrs};

/// Resolves `host:port`. It prefers IPv4, which is where clients try `localhost`.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let hint = "give an address and a port, like 127.0.0.1:7450";
    let addresses = text.to_socket_addrs().map_err(|error| format!("{error}; {hint}"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| hint.into())
}
