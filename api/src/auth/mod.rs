//! Who a caller is, and what that allows.

mod origin;
mod tokens;
mod voucher;

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use tightknit_scheduler::cluster::{Allocation, Cluster, Demand, NodeName};

pub(crate) use origin::OriginGuard;
use tokens::Identity;
pub(crate) use tokens::Tokens;
pub use tokens::{Role, issue_token};
pub use voucher::{Verdict, Voucher};

use crate::problem::Problem;

/// The holder of a token, or with `None` anyone at a service that has no tokens.
#[derive(Clone)]
pub(crate) struct Caller(Option<Arc<Identity>>);

/// What a request's `Authorization` header came to. Only a route that asks for a [`Caller`] refuses it.
#[derive(Clone)]
pub(crate) struct Authentication(pub Result<Caller, &'static str>);

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let found = parts.extensions.get::<Authentication>().cloned();
        found
            .map_or(Err("the request was not checked"), |Authentication(caller)| caller)
            .map_err(unauthenticated)
    }
}

pub(crate) fn unauthenticated(cause: &str) -> Problem {
    let detail = format!("{cause}; set TIGHTKNIT_TOKEN, or send `Authorization: Bearer TOKEN`");
    Problem::new(StatusCode::UNAUTHORIZED, "unauthenticated", detail)
}

impl Caller {
    /// The name of its token.
    pub fn name(&self) -> Option<&str> {
        Some(&self.0.as_ref()?.name)
    }

    /// Without tokens, anyone is an admin.
    pub fn role(&self) -> Role {
        self.0.as_ref().map_or(Role::Admin, |identity| identity.role)
    }

    /// Its name, if it is held to its own allocations.
    pub fn user(&self) -> Option<&str> {
        self.0
            .as_ref()
            .filter(|identity| identity.role == Role::User)
            .map(|identity| &*identity.name)
    }

    pub fn may_read(&self) -> Result<(), Problem> {
        self.may("read the cluster", |identity| identity.role != Role::Node)
    }

    pub fn may_administer(&self) -> Result<(), Problem> {
        self.may("do this, which takes an admin", |_| false)
    }

    pub fn may_allocate(&self) -> Result<(), Problem> {
        self.may("hold allocations", |identity| identity.role == Role::User)
    }

    pub fn may_form_cliques(&self) -> Result<(), Problem> {
        self.may("form a clique by name", |identity| identity.role != Role::Reader)
    }

    pub fn may_speak_for(&self, node: &NodeName) -> Result<(), Problem> {
        self.may("speak for this node", |identity| {
            identity.role == Role::Node && identity.name == node.to_string()
        })
    }

    pub fn may_control(&self, allocation: &Allocation) -> Result<(), Problem> {
        self.may("act on another's allocation", |identity| {
            identity.role == Role::User && allocation.demand.user.as_deref() == Some(&identity.name)
        })
    }

    /// A user's demand must be in their name, and in one of their queues or a queue within those.
    pub fn may_ask(&self, demand: &Demand, cluster: &Cluster) -> Result<(), Problem> {
        self.may("allocate in another's name", |identity| {
            demand.user.as_deref() == Some(&identity.name)
        })?;
        let Some(identity) = self.0.as_ref().filter(|identity| identity.role == Role::User) else {
            return Ok(());
        };
        let parent =
            |name: &&str| cluster.queues().find(|queue| *queue.name == **name)?.parent.as_deref();
        let is_listed = |name: &str| {
            identity.queues.iter().any(|own| own == "*" || own.rsplit('.').next() == Some(name))
        };
        if std::iter::successors(Some(demand.queue_name()), parent).any(is_listed) {
            return Ok(());
        }
        self.may(&format!("use this queue; its queues are {}", identity.queues.join(", ")), |_| {
            false
        })
    }

    fn may(&self, action: &str, is_allowed: impl Fn(&Identity) -> bool) -> Result<(), Problem> {
        match self
            .0
            .as_deref()
            .filter(|identity| identity.role != Role::Admin && !is_allowed(identity))
        {
            None => Ok(()),
            Some(Identity { name, role, .. }) => Err(Problem::new(
                StatusCode::FORBIDDEN,
                "forbidden",
                format!("the token of {role} {name} may not {action}"),
            )),
        }
    }
}
