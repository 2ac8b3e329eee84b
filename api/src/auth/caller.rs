//! The caller of a route, and the checks of the caller's rights.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use tightknit_scheduler::cluster::{Allocation, AllocationSpec, Cluster, NodeName};
use tightknit_topology::shared::excerpt;

use super::role::Role;
use crate::problem::Problem;

/// The holder of a token.
pub(crate) struct Identity {
    pub name: String,
    pub role: Role,
    /// The queues that a user may use, with their descendants. `*` stands for all queues.
    pub queues: Vec<String>,
}

/// An authenticated caller. A route that takes one as an argument refuses anyone else with 401.
#[derive(Clone)]
pub(crate) enum Caller {
    /// Anyone at a service that has no tokens. Such a caller may do everything.
    Anonymous,
    Known(Arc<Identity>),
}

/// The result of checking a request's token. The middleware attaches it to the request.
#[derive(Clone)]
pub(crate) enum Authentication {
    Accepted(Caller),
    /// The token is missing or unknown. Routes that need no [`Caller`] still answer.
    Rejected(&'static str),
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let cause = match parts.extensions.get::<Authentication>() {
            Some(Authentication::Accepted(caller)) => return Ok(caller.clone()),
            Some(Authentication::Rejected(cause)) => cause,
            None => "the request was not checked",
        };
        let detail = format!("{cause}; set TIGHTKNIT_TOKEN, or send `Authorization: Bearer TOKEN`");
        Err(Problem::new(StatusCode::UNAUTHORIZED, "unauthenticated", detail))
    }
}

impl Caller {
    /// The name of the caller's token.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Anonymous => None,
            Self::Known(identity) => Some(&identity.name),
        }
    }

    pub fn role(&self) -> Role {
        match self {
            Self::Anonymous => Role::Admin,
            Self::Known(identity) => identity.role,
        }
    }

    /// The caller's name if the caller has the role `user`, and so controls only allocations in
    /// that name.
    pub fn user_name(&self) -> Option<&str> {
        if self.role() == Role::User { self.name() } else { None }
    }

    /// The queues that a user's token lists. Other roles have no such list.
    pub fn user_queues(&self) -> &[String] {
        match self {
            Self::Known(identity) if identity.role == Role::User => &identity.queues,
            _ => &[],
        }
    }

    pub fn may_read(&self) -> Result<(), Problem> {
        self.check("read the cluster", |identity| identity.role != Role::Node)
    }

    pub fn may_administer(&self) -> Result<(), Problem> {
        self.check("do this, which takes an admin", |_| false)
    }

    pub fn may_allocate(&self) -> Result<(), Problem> {
        self.check("hold allocations", |identity| identity.role == Role::User)
    }

    pub fn may_form_cliques(&self) -> Result<(), Problem> {
        self.check("form a clique by name", |identity| identity.role != Role::Reader)
    }

    /// Checks that the caller may register and report this node.
    pub fn may_act_for_node(&self, node: &NodeName) -> Result<(), Problem> {
        self.check("speak for this node", |identity| {
            identity.role == Role::Node && identity.name == node.to_string()
        })
    }

    /// Checks that the caller may renew, release and launch on this allocation, and see its secret.
    pub fn may_control(&self, allocation: &Allocation) -> Result<(), Problem> {
        self.check("act on another's allocation", |identity| {
            identity.role == Role::User && allocation.spec.user.as_deref() == Some(&identity.name)
        })
    }

    /// Fills in what a request leaves to its token: the user, and the queue if there is only one
    /// that the user may use. Call it before [`Self::may_request`].
    pub fn fill_in_defaults(&self, spec: &mut AllocationSpec, cluster: &Cluster) {
        if spec.user.is_none() {
            spec.user = self.name().map(Arc::from);
        }
        if let Self::Known(identity) = self
            && identity.role == Role::User
            && spec.queue.is_none()
        {
            spec.queue = identity.only_queue(cluster);
        }
        spec.omit_default_queue();
    }

    /// Checks that the caller may change or cancel a job of this user, and see its command, its
    /// output and its terminal.
    pub fn may_control_job_of(&self, user: Option<&str>) -> Result<(), Problem> {
        self.check("act on, or see the output of, another's job", |identity| {
            identity.role == Role::User && user == Some(&identity.name)
        })
    }

    /// Checks that a user's request is in the user's own name, and in one of the user's queues.
    pub fn may_request(&self, spec: &AllocationSpec, cluster: &Cluster) -> Result<(), Problem> {
        self.check("allocate in another's name", |identity| {
            spec.user.as_deref() == Some(&identity.name)
        })?;
        if let Self::Known(identity) = self
            && identity.role == Role::User
            && !identity.may_use_queue(spec.queue_name(), cluster)
        {
            let action = format!(
                "use the queue `{}`; its queues are {}, and those below them, so name one of these",
                excerpt(spec.queue_name()),
                identity.queues.join(", ")
            );
            return Err(identity.forbidden(&action));
        }
        Ok(())
    }

    /// Lets an admin do anything, and any other caller what `is_allowed` accepts.
    fn check(&self, action: &str, is_allowed: impl Fn(&Identity) -> bool) -> Result<(), Problem> {
        let Self::Known(identity) = self else { return Ok(()) };
        if identity.role == Role::Admin || is_allowed(identity) {
            return Ok(());
        }
        Err(identity.forbidden(action))
    }
}

impl Identity {
    /// Whether the token lists this queue or one of the queue's ancestors.
    fn may_use_queue(&self, queue: &str, cluster: &Cluster) -> bool {
        let mut next = Some(queue);
        while let Some(name) = next {
            if self.lists_queue(name) {
                return true;
            }
            let status = cluster.queues().find(|status| *status.name == *name);
            next = status.and_then(|status| status.parent.as_deref());
        }
        false
    }

    /// The queue that takes this user's allocations, if exactly one does.
    fn only_queue(&self, cluster: &Cluster) -> Option<Arc<str>> {
        let mut usable_parents = BTreeSet::new();
        let mut only = None;
        // A parent comes before its children.
        for queue in cluster.queues() {
            let has_usable_parent =
                queue.parent.as_ref().is_some_and(|parent| usable_parents.contains(parent));
            if !has_usable_parent && !self.lists_queue(&queue.name) {
                continue;
            }
            if !queue.is_leaf {
                usable_parents.insert(&queue.name);
            } else if only.replace(&queue.name).is_some() {
                return None;
            }
        }
        only.cloned()
    }

    /// A token may list a queue by a dotted path, whose last part is the queue's name.
    fn lists_queue(&self, name: &str) -> bool {
        self.queues.iter().any(|listed| listed == "*" || listed.rsplit('.').next() == Some(name))
    }

    fn forbidden(&self, action: &str) -> Problem {
        let detail = format!("the token of {} {} may not {action}", self.role, self.name);
        Problem::new(StatusCode::FORBIDDEN, "forbidden", detail)
    }
}
