//! Send and receive. Both ends tell what they called ahead of the data.

use super::channel::{Channel, Step};
use crate::Error;
use crate::tensor::Call;

pub(crate) fn transfer(
    channel: &mut impl Channel,
    send: Option<(Call, &[u8])>,
    receive: Option<(Call, &mut [u8])>,
) -> Result<(), Error> {
    let ((send, outgoing), (receive, into)) = (send.unzip(), receive.unzip());
    let (to, from) =
        (send.and_then(|call| call.partner()), receive.and_then(|call| call.partner()));
    let into = into.unwrap_or_default();
    if to == Some(channel.rank()) {
        into.copy_from_slice(outgoing.unwrap_or_default());
        return Ok(());
    }
    let hear = |from, expected| Step { from, expected, ..Step::default() };
    let data = Step { to, outgoing, from, into, ..Step::default() };
    for (partner, told) in [(to, send), (from, receive)] {
        channel.step(Step { to: partner, told, ..Step::default() })?;
    }
    if to.is_some() && from.is_some() && to != from {
        // Either partner may come only once the other has been served.
        channel.step(Step { expected: receive, ..data })?;
        return channel.step(hear(to, send));
    }
    // A rank that is both partners has told its send first, which this rank's receive must fit.
    channel.step(hear(from, receive))?;
    channel.step(hear(to, send))?;
    channel.step(data)
}
