//! A context, with its barriers and its gathers and broadcasts of objects.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoding::encode;
use super::operation::Operation;
use crate::Error;
use crate::control::{ControlPlane, Key};
use crate::error::check_rank;
use crate::tree::{TreeNode, Trees};

const MAX_NAME_BYTES: usize = 256;

/// The way that a broadcast takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// From rank to rank round the ring. Each sends the object once, which suits large ones.
    Chain,
    /// Along a minimum spanning tree of the link graph, which crosses each costly link once.
    Tree,
}

impl Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Chain => "chain",
            Self::Tree => "tree",
        })
    }
}

/// A name space for operations on objects. Clone it to use it from several threads.
///
/// Ranks' operations are matched by context and operation name, so those of different names may
/// run at once and in any order. A name can be used again once its operation has returned.
#[derive(Clone)]
pub struct Context {
    control: Arc<ControlPlane>,
    pub(super) trees: Arc<Trees>,
    name: String,
}

impl Context {
    pub(crate) fn new(control: Arc<ControlPlane>, trees: Arc<Trees>, name: &str) -> Self {
        Self { control, trees, name: name.into() }
    }

    /// The same clique's context of another name.
    #[doc(hidden)]
    pub fn renamed(&self, name: &str) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    /// Waits for every rank, and tells all the same: whether every rank said `ok`.
    pub fn barrier(&self, name: &str, ok: bool) -> Result<bool, Error> {
        let operation = self.begin(name, "barrier")?;
        // A rank that is ok sends an empty message, and one that objects sends a byte.
        let own = if ok { Vec::new() } else { vec![0] };
        let keep_objection = |own: Vec<u8>, theirs| Ok(if own.is_empty() { theirs } else { own });
        let objection = operation.allreduce(&self.trees.spanning(0), own, keep_objection)?;
        Ok(objection.is_empty())
    }

    /// Gives the root every rank's list, in rank order. The others get `None`, without waiting for
    /// it.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        objects: &[T],
        root: usize,
    ) -> Result<Option<Vec<Vec<T>>>, Error> {
        check_rank("root", root, self.control.size)?;
        let operation = self.begin(name, format_args!("object gather to rank {root}"))?;
        let own = encode(objects)?;
        if self.control.rank != root {
            operation.send(root, &own)?;
            return Ok(None);
        }
        let mut lists = Vec::new();
        for rank in 0..self.control.size {
            if rank == root {
                lists.push(operation.decode_list(&own, rank)?);
            } else {
                let message = operation.receive(rank)?;
                lists.push(operation.decode_list(&message, rank)?);
            }
        }
        Ok(Some(lists))
    }

    /// Gives every rank every rank's list, in rank order.
    pub fn allgather<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        objects: &[T],
    ) -> Result<Vec<Vec<T>>, Error> {
        let operation = self.begin(name, "object allgather")?;
        let own = LabelledList { rank: self.control.rank, bytes: &encode(objects)? }.to_bytes();
        let append = |mut own: Vec<u8>, theirs| {
            own.extend(theirs);
            Ok(own)
        };
        let all = operation.allreduce(&self.trees.spanning(0), own, append)?;
        let mut lists = match LabelledList::parse_all(&all) {
            Some(lists) if lists.len() == self.control.size => lists,
            _ => return Err(operation.fail_as_garbled(0)),
        };
        lists.sort_unstable_by_key(|list| list.rank);
        lists.iter().map(|list| operation.decode_list(list.bytes, list.rank)).collect()
    }

    /// The send-only broadcast, with this rank as the root. It returns once the object is on its
    /// way, and the others call [`broadcast`](Self::broadcast) when they are ready.
    pub fn send_broadcast<T: Serialize + ?Sized>(
        &self,
        name: &str,
        object: &T,
        route: Route,
    ) -> Result<(), Error> {
        let (operation, node) = self.begin_broadcast(name, self.control.rank, route)?;
        operation.send_broadcast(&node, &encode([object])?, false)
    }

    /// The send-or-receive broadcast: gives every rank the root's `object`, which the others leave
    /// out. The root returns once every rank has it.
    pub fn broadcast<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        object: Option<T>,
        root: usize,
        route: Route,
    ) -> Result<T, Error> {
        let (operation, node) = self.begin_broadcast(name, root, route)?;
        if self.control.rank != root {
            let message = operation.receive_broadcast(&node)?;
            return operation.decode_one(&message, root);
        }
        let Some(object) = object else {
            let problem = format!("rank {root} is the root, so it must give the object");
            return Err(Error::Argument(problem));
        };
        operation.send_broadcast(&node, &encode([&object])?, true)?;
        Ok(object)
    }

    /// Begins the operation of this `name`. Every rank must give the same `description`.
    pub(super) fn begin(&self, name: &str, description: impl Display) -> Result<Operation, Error> {
        let allowed = 1..=MAX_NAME_BYTES;
        if !allowed.contains(&name.len()) || !allowed.contains(&self.name.len()) {
            return Err(Error::Argument(format!(
                "the names of a context and an operation must have 1 to {MAX_NAME_BYTES} bytes"
            )));
        }
        let key = Key { context: self.name.clone(), name: name.into() };
        let call = format!("{description} ({name:?} in {:?})", self.name);
        Operation::begin(&self.control, key, call)
    }

    fn begin_broadcast(
        &self,
        name: &str,
        root: usize,
        route: Route,
    ) -> Result<(Operation, Arc<TreeNode>), Error> {
        check_rank("root", root, self.control.size)?;
        let operation = self.begin(name, format_args!("{route} broadcast from rank {root}"))?;
        let node = match route {
            Route::Chain => self.trees.chain(root),
            Route::Tree => self.trees.spanning(root),
        };
        Ok((operation, node))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({:?})", self.name)
    }
}

/// One rank's encoded objects in an allgather. On the wire they follow the rank and their length,
/// each a little-endian `u64`.
struct LabelledList<'a> {
    rank: usize,
    bytes: &'a [u8],
}

impl<'a> LabelledList<'a> {
    fn to_bytes(&self) -> Vec<u8> {
        let rank = (self.rank as u64).to_le_bytes();
        let len = (self.bytes.len() as u64).to_le_bytes();
        [&rank, &len, self.bytes].concat()
    }

    fn parse_all(mut rest: &'a [u8]) -> Option<Vec<Self>> {
        let mut lists = Vec::new();
        while !rest.is_empty() {
            let rank = take_number(&mut rest)?;
            let len = take_number(&mut rest)?;
            let bytes = rest.split_off(..len)?;
            lists.push(Self { rank, bytes });
        }
        Some(lists)
    }
}

fn take_number(bytes: &mut &[u8]) -> Option<usize> {
    let (number, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u64::from_le_bytes(*number) as usize)
}
