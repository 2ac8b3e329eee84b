//! Send and receive. Both ends tell what they called before any data moves.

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
    for (partner, header) in [(to, send), (from, receive)] {
        channel.step(Step { to: partner, header, ..Step::default() })?;
    }
    // A rank that is both partners has told its send first, which this rank's receive must fit.
    for (partner, header) in [(from, receive), (to, send)] {
        channel.step(Step { from: partner, header, ..Step::default() })?;
    }
    channel.step(Step { to, outgoing, from, into, ..Step::default() })
}
