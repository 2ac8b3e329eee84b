//! From a request on the wire to the core's demand.

use std::sync::Arc;

use tightknit_client::{self as wire, AllocationRequest};
use tightknit_scheduler::cluster::{Conditions, Demand, Level, NodeName};
use tightknit_scheduler::{Policy, Require};

use crate::problem::Problem;

pub(crate) fn demand(request: AllocationRequest) -> Result<Demand, Problem> {
    let mut demand = Demand::new(request.gpus);
    demand.containers = request.containers.unwrap_or(1);
    demand.policy = policy(request.policy)?;
    let (require, prefer) =
        (request.require.unwrap_or_default(), request.prefer.unwrap_or_default());
    demand.require = links(require.links)?;
    if prefer.links.is_some() {
        let detail = r#"the best links are always preferred; to prefer one NVLink domain, give {"level": "nvlink"}"#;
        return Err(Problem::invalid(detail));
    }
    (demand.needs, demand.prefers) = (conditions(require)?, conditions(prefer)?);
    demand.mix_models = request.mix_models.unwrap_or(false);
    demand.node = request.node.as_deref().map(NodeName::new).transpose()?;
    demand.queue = request.queue.filter(|queue| queue != "default").map(Into::into);
    demand.user = request.user.filter(|user| !user.is_empty()).map(Into::into);
    demand.priority = request.priority.unwrap_or(0);
    (demand.ttl_seconds, demand.max_run_seconds) = (request.ttl_seconds, request.max_run_seconds);
    (demand.wait, demand.hold_out_seconds) =
        (request.wait.unwrap_or(false), request.hold_out_seconds);
    Ok(demand)
}

pub(crate) fn policy(given: Option<wire::Policy>) -> Result<Policy, Problem> {
    match given {
        None | Some(wire::Policy::Pack) => Ok(Policy::Pack),
        Some(wire::Policy::Spread) => Ok(Policy::Spread),
        Some(other) => Err(unsupported(other)),
    }
}

pub(crate) fn links(given: Option<wire::Require>) -> Result<Option<Require>, Problem> {
    match given {
        None => Ok(None),
        Some(wire::Require::Nvlink) => Ok(Some(Require::Nvlink)),
        Some(wire::Require::Socket) => Ok(Some(Require::Socket)),
        Some(other) => Err(unsupported(other)),
    }
}

fn conditions(given: wire::Conditions) -> Result<Option<Arc<Conditions>>, Problem> {
    let mut conditions = Conditions::default();
    conditions.level = match given.level {
        None => None,
        Some(wire::Level::Nvlink) => Some(Level::Nvlink),
        Some(wire::Level::Node) => Some(Level::Node),
        Some(wire::Level::Rack) => Some(Level::Rack),
        Some(wire::Level::Spine) => Some(Level::Spine),
        Some(other) => return Err(unsupported(other)),
    };
    (conditions.model, conditions.memory_mib) = (given.model, given.memory_mib);
    (conditions.near_nic, conditions.launcher, conditions.labels) =
        (given.near_nic, given.launcher, given.labels);
    Ok((conditions != Conditions::default()).then(|| Arc::new(conditions)))
}

fn unsupported(value: impl std::fmt::Debug) -> Problem {
    Problem::invalid(format!("this service does not know {value:?}"))
}
