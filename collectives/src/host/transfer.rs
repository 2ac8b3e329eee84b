//! Send and receive. Each end sends the other its call ahead of the data, and checks the other's.

use super::channel::{Channel, Step};
use crate::Error;
use crate::tensor::Call;

/// A send, a receive, or both at once. Each half is a call with its memory.
pub(crate) fn transfer(
    channel: &mut impl Channel,
    send: Option<(Call, &[u8])>,
    receive: Option<(Call, &mut [u8])>,
) -> Result<(), Error> {
    let (send_call, outgoing) = send.unzip();
    let (receive_call, into) = receive.unzip();
    let into = into.unwrap_or_default();
    let to = send_call.and_then(|call| call.partner());
    let from = receive_call.and_then(|call| call.partner());
    if to == Some(channel.rank()) {
        into.copy_from_slice(outgoing.unwrap_or_default());
        return Ok(());
    }

    channel.step(send_header(to, send_call))?;
    channel.step(send_header(from, receive_call))?;
    let data = Step { to, outgoing, from, into, ..Step::default() };
    let has_two_partners = to.is_some() && from.is_some() && to != from;
    if has_two_partners {
        // Either partner may make its call only once the other has been served, so the data does
        // not wait for the headers.
        channel.step(Step { expected_header: receive_call, ..data })?;
        return channel.step(check_header(to, send_call));
    }
    // A rank that is both partners has sent the header of its send first, which must fit this
    // rank's receive.
    channel.step(check_header(from, receive_call))?;
    channel.step(check_header(to, send_call))?;
    channel.step(data)
}

/// A step that only sends a header. Without a partner it does nothing.
#[inline]
fn send_header(to: Option<usize>, header: Option<Call>) -> Step<'static> {
    Step { to, header, ..Step::default() }
}

/// A step that only receives a header and checks it. Without a partner it does nothing.
#[inline]
fn check_header(from: Option<usize>, expected_header: Option<Call>) -> Step<'static> {
    Step { from, expected_header, ..Step::default() }
}
