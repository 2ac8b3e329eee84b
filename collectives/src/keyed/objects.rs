//! Barriers, gathers and broadcasts of objects.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encode;
use super::operation::Operation;
use crate::error::check_rank;
use crate::post::{Key, Post};
use crate::tree::{Branch, Trees};
use crate::{Clique, Error};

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
    pub(super) post: Arc<Post>,
    pub(super) trees: Arc<Trees>,
    name: String,
}

impl Clique {
    /// The context of this name, which lasts as long as the clique.
    pub fn context(&self, name: &str) -> Context {
        Context { post: Arc::clone(&self.post), trees: Arc::clone(&self.trees), name: name.into() }
    }
}

impl Context {
    /// The same clique's context of another name.
    #[doc(hidden)]
    pub fn renamed(&self, name: &str) -> Self {
        Self { name: name.into(), ..self.clone() }
    }
    /// Waits for every rank, and tells all the same: whether every rank said `ok`.
    pub fn barrier(&self, name: &str, ok: bool) -> Result<bool, Error> {
        let operation = self.begin(name, "barrier")?;
        let all_ok = |mut own: Vec<u8>, theirs: Vec<u8>| {
            own.extend(theirs);
            own.truncate(1);
            Ok(own)
        };
        // An objection is a message that is not empty.
        Ok(self.up_and_down(&operation, vec![0; usize::from(!ok)], all_ok)?.is_empty())
    }

    /// Gives the root every rank's list, in rank order. The others get `None`, without waiting for it.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        objects: &[T],
        root: usize,
    ) -> Result<Option<Vec<Vec<T>>>, Error> {
        check_rank("root", root, self.post.size)?;
        let (operation, own) =
            (self.begin(name, format_args!("object gather to rank {root}"))?, encode(objects)?);
        if self.post.rank != root {
            return operation.send(root, &own).map(|()| None);
        }
        let list = |rank| match rank == root {
            true => operation.objects(&own, rank),
            false => operation.objects(&operation.receive(rank)?, rank),
        };
        (0..self.post.size).map(list).collect::<Result<_, _>>().map(Some)
    }

    /// Gives every rank every rank's list, in rank order.
    pub fn allgather<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        objects: &[T],
    ) -> Result<Vec<Vec<T>>, Error> {
        let (operation, list) = (self.begin(name, "object allgather")?, encode(objects)?);
        let label = [self.post.rank as u64, list.len() as u64].map(u64::to_le_bytes);
        let append = |mut own: Vec<u8>, theirs| {
            own.extend(theirs);
            Ok(own)
        };
        let all = self.up_and_down(&operation, [label.as_flattened(), &list].concat(), append)?;
        let mut lists = labelled_lists(&all)
            .filter(|lists| lists.len() == self.post.size)
            .ok_or_else(|| operation.garbled(0))?;
        lists.sort_unstable_by_key(|&(rank, _)| rank);
        lists.into_iter().map(|(rank, list)| operation.objects(list, rank)).collect()
    }

    /// The send-only broadcast, with this rank as the root. It returns once the object is on its way,
    /// and the others call [`broadcast`](Self::broadcast) when they are ready.
    pub fn send_broadcast<T: Serialize + ?Sized>(
        &self,
        name: &str,
        object: &T,
        route: Route,
    ) -> Result<(), Error> {
        let (operation, branch) = self.begin_broadcast(name, self.post.rank, route)?;
        operation.spread(&branch, &encode([object])?, false)
    }

    /// The send-or-receive broadcast: gives every rank the root's `object`, which the others leave out.
    /// The root returns once every rank has it.
    pub fn broadcast<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        object: Option<T>,
        root: usize,
        route: Route,
    ) -> Result<T, Error> {
        let (operation, branch) = self.begin_broadcast(name, root, route)?;
        if self.post.rank != root {
            return operation.object(&operation.follow(&branch)?, root);
        }
        let object = object.ok_or_else(|| {
            Error::Argument(format!("rank {root} is the root, so it must give the object"))
        })?;
        operation.spread(&branch, &encode([&object])?, true).map(|()| object)
    }

    pub(super) fn begin(&self, name: &str, what: impl Display) -> Result<Operation, Error> {
        if [name, &self.name].iter().any(|name| !(1..=MAX_NAME_BYTES).contains(&name.len())) {
            return Err(Error::Argument(format!(
                "the names of a context and an operation must have 1 to {MAX_NAME_BYTES} bytes"
            )));
        }
        let key = Key { context: self.name.clone(), name: name.into() };
        Operation::begin(&self.post, key, format!("{what} ({name:?} in {:?})", self.name))
    }

    /// Merges all ranks' messages on their way up to rank 0, and gives all the whole.
    pub(super) fn up_and_down(
        &self,
        operation: &Operation,
        mut own: Vec<u8>,
        mut merge: impl FnMut(Vec<u8>, Vec<u8>) -> Result<Vec<u8>, Error>,
    ) -> Result<Vec<u8>, Error> {
        let branch = self.trees.spanning(0);
        for &(child, _) in &branch.children {
            own = merge(own, operation.receive(child)?)?;
        }
        let Some(parent) = branch.parent else {
            return operation.spread(&branch, &own, false).map(|()| own);
        };
        operation.send(parent, &own)?;
        drop(own);
        operation.follow(&branch)
    }

    fn begin_broadcast(
        &self,
        name: &str,
        root: usize,
        route: Route,
    ) -> Result<(Operation, Arc<Branch>), Error> {
        check_rank("root", root, self.post.size)?;
        let operation = self.begin(name, format_args!("{route} broadcast from rank {root}"))?;
        let branch = match route {
            Route::Chain => self.trees.chain(root),
            Route::Tree => self.trees.spanning(root),
        };
        Ok((operation, branch))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({:?})", self.name)
    }
}

/// Parts lists that each follow their rank and their length.
fn labelled_lists(mut bytes: &[u8]) -> Option<Vec<(usize, &[u8])>> {
    let number = |bytes: &mut &[u8]| {
        Some(u64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?) as usize)
    };
    let mut lists = Vec::new();
    while !bytes.is_empty() {
        let (rank, len) = (number(&mut bytes)?, number(&mut bytes)?);
        lists.push((rank, bytes.split_off(..len)?));
    }
    Some(lists)
}
