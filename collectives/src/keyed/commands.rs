//! The queue of commands from rank 0 to the other ranks.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoding::encode;
use super::operation::Operation;
use crate::Error;
use crate::control::{ControlPlane, Key};

/// The queue that carries rank 0's commands to every other rank, in order and once each.
///
/// It is connected from the join on: commands wait in it, and a rank that falls far behind holds
/// back the root.
pub struct Commands<C> {
    operation: Operation,
    command: PhantomData<fn(C) -> C>,
}

impl<C: Serialize + DeserializeOwned> Commands<C> {
    pub(crate) fn open(control: &Arc<ControlPlane>) -> Result<Self, Error> {
        // This key is free, since no context may have an empty name.
        let key = Key { context: String::new(), name: String::new() };
        let operation = Operation::begin(control, key, "the queue of commands".into())?;
        Ok(Self { operation, command: PhantomData })
    }

    /// On rank 0: sends `command` to all others.
    pub fn send(&mut self, command: &C) -> Result<(), Error> {
        let control = &self.operation.control;
        if control.rank != 0 {
            let problem = format!("only rank 0 sends commands, and this is rank {}", control.rank);
            return Err(Error::Argument(problem));
        }
        let message = encode([command])?;
        for rank in 1..control.size {
            self.operation.send(rank, &message)?;
        }
        Ok(())
    }

    /// On the other ranks: the next command, which must come within the clique's timeout.
    pub fn receive(&mut self) -> Result<C, Error> {
        self.check_is_receiver()?;
        let message = self.operation.receive(0)?;
        self.operation.decode_one(&message, 0)
    }

    /// As [`receive`](Self::receive), but gives `None` after `patience`, and the clique goes on.
    pub fn poll(&mut self, patience: Duration) -> Result<Option<C>, Error> {
        self.check_is_receiver()?;
        match self.operation.receive_within(0, patience)? {
            Some(message) => Ok(Some(self.operation.decode_one(&message, 0)?)),
            None => Ok(None),
        }
    }

    fn check_is_receiver(&self) -> Result<(), Error> {
        if self.operation.control.rank == 0 {
            return Err(Error::Argument("rank 0 sends the commands, and gets none".into()));
        }
        Ok(())
    }
}

impl<C> fmt::Debug for Commands<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Commands<{}>", std::any::type_name::<C>())
    }
}
