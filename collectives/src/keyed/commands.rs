use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encode;
use super::operation::Operation;
use crate::post::Key;
use crate::{Clique, Error};

/// The queue that carries rank 0's commands to every other rank, in order and once each.
///
/// It is connected from the join on: commands wait in it, and a rank that falls far behind holds
/// back the root.
pub struct Commands<C> {
    operation: Operation,
    command: PhantomData<fn(C) -> C>,
}

impl Clique {
    /// This rank's end of the queue of commands, whose type is the program's own.
    pub fn commands<C: Serialize + DeserializeOwned>(&self) -> Result<Commands<C>, Error> {
        // No context may have an empty name.
        let key = Key { context: String::new(), name: String::new() };
        Ok(Commands {
            operation: Operation::begin(&self.post, key, "the queue of commands".into())?,
            command: PhantomData,
        })
    }
}

impl<C: Serialize + DeserializeOwned> Commands<C> {
    /// On rank 0: sends `command` to all others.
    pub fn send(&mut self, command: &C) -> Result<(), Error> {
        let post = &self.operation.post;
        if post.rank != 0 {
            return Err(Error::Argument(format!(
                "only rank 0 sends commands, and this is rank {}",
                post.rank
            )));
        }
        let message = encode([command])?;
        (1..post.size).try_for_each(|rank| self.operation.send(rank, &message))
    }

    /// On the other ranks: the next command, which must come within the clique's timeout.
    pub fn receive(&mut self) -> Result<C, Error> {
        Ok(self.next(None)?.expect("only patience ends without an error"))
    }

    /// As [`receive`](Self::receive), but gives `None` after `patience`, and the clique goes on.
    pub fn poll(&mut self, patience: Duration) -> Result<Option<C>, Error> {
        self.next(Some(patience))
    }

    fn next(&mut self, patience: Option<Duration>) -> Result<Option<C>, Error> {
        if self.operation.post.rank == 0 {
            return Err(Error::Argument("rank 0 sends the commands, and gets none".into()));
        }
        self.operation
            .receive_within(0, patience)?
            .map(|message| self.operation.object(&message, 0))
            .transpose()
    }
}

impl<C> fmt::Debug for Commands<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Commands<{}>", std::any::type_name::<C>())
    }
}
