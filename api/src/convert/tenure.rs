//! Makes the audit trail's entries: who held which GPUs, and from when until when.

use tightknit_client::{Decimal, Holding, Tenure};
use tightknit_scheduler::cluster::{Allocation, NodeStatus, Tenant};

use super::allocation::cause;

/// An allocation's time on its GPUs; `None` if the allocation holds none.
pub(crate) fn of_allocation(allocation: &Allocation, until_ms: Option<u64>) -> Option<Tenure> {
    if allocation.containers.is_empty() {
        return None;
    }
    let mut tenure = Tenure::default();
    tenure.allocation = allocation.id.to_string();
    tenure.queue = allocation.spec.queue_name().into();
    tenure.user = allocation.spec.user.as_deref().map(String::from);
    tenure.from_ms = allocation.granted_ms.unwrap_or(0);
    tenure.until_ms = until_ms;
    tenure.cause = cause(allocation).map(String::from);
    for container in &allocation.containers {
        let mut holding = Holding::default();
        holding.node = container.node.to_string();
        holding.gpus = container.gpus.iter().collect();
        let thousandths = container.slice.as_ref().map(|slice| slice.share.thousandths() as u64);
        holding.gpu_fraction = thousandths.map(Decimal::from_thousandths);
        holding.uuids = container.uuids.clone();
        tenure.holdings.push(holding);
    }
    Some(tenure)
}

/// The whole time on its GPUs of an allocation that stood as `before` until it was `released`.
pub(crate) fn of_release(before: &Allocation, released: &Allocation) -> Option<Tenure> {
    let mut tenure = of_allocation(before, released.released_ms)?;
    tenure.cause = cause(released).map(String::from);
    Some(tenure)
}

/// A tenant's time on its GPUs. A pod's namespace counts as its user.
pub(crate) fn of_tenant(
    node: &NodeStatus,
    name: &str,
    tenant: &Tenant,
    until_ms: Option<u64>,
) -> Tenure {
    let mut holding = Holding::default();
    holding.node = node.name.to_string();
    holding.gpus = tenant.gpus.iter().collect();
    holding.uuids = tenant.gpus.iter().map(|gpu| node.topology.gpu(gpu)?.uuid.clone()).collect();

    let mut tenure = Tenure::default();
    tenure.allocation = name.into();
    tenure.user = name.split_once('/').map(|(namespace, _pod)| namespace.into());
    tenure.from_ms = tenant.since_ms;
    tenure.until_ms = until_ms;
    tenure.holdings.push(holding);
    tenure
}
