//! Reports to the service which pods have which GPUs. The kubelet is the only source for that.
//!
//! The service grants pods only whole GPUs. So it is told of no MIG instance, and that time-sliced
//! GPUs are withheld. Neither then counts towards a queue, or as anybody's usage.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tightknit_agent::shared::Reporter;
use tightknit_client::Owner;
use tightknit_scheduler::GpuSet;
use tightknit_topology::{Topology, Withheld};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::error::Error;
use crate::node::admin_access::AdminAccess;
use crate::node::devices::{Devices, DevicesWatch};
use crate::node::kubelet::{Assignment, Kubelet};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after an `Allocate`. The kubelet records an assignment only after our answer.
const DELAY_AFTER_ALLOCATE: Duration = Duration::from_millis(100);
/// How long the kubelet's list counts as incomplete after a failed call. A kubelet that has just
/// started answers before it knows all its pods.
const KUBELET_STARTUP_TIME: Duration = Duration::from_secs(5);

/// The GPUs of each pod, by `namespace/pod`.
type Tenants = BTreeMap<String, GpuSet>;

/// Polls the kubelet and reports: every second, and when `allocated` is notified.
pub async fn keep_reporting(
    kubelet: &Kubelet,
    devices: &DevicesWatch,
    allocated: &Notify,
    mut tracker: TenantTracker,
    mut reporter: Reporter,
) -> Result<Infallible, Error> {
    reporter.report.owner = Owner::Kubelet;
    reporter.utilization = devices.borrow().utilization.clone();
    loop {
        let devices = Arc::clone(&devices.borrow());
        tracker.poll(kubelet, &devices).await;
        if let Some(tenants) = &tracker.tenants {
            reporter.report.faults.clone_from(&devices.faults);
            reporter = send_report(reporter, tenants, tracker.reported_topology(&devices)).await?;
        }
        if timeout(POLL_INTERVAL, allocated.notified()).await.is_ok() {
            sleep(DELAY_AFTER_ALLOCATE).await;
        }
    }
}

/// Remembers the tenants through a restart of the kubelet.
#[derive(Default)]
pub struct TenantTracker {
    /// `None` until the kubelet has answered once.
    tenants: Option<Tenants>,
    last_failure: Option<Instant>,
    /// Is set on a node whose GPUs go to claims.
    admin_access: Option<AdminAccess>,
    /// Whether pods share the node's GPUs, so that none is a tenant.
    is_time_sliced: bool,
}

impl TenantTracker {
    pub fn for_plugin(is_time_sliced: bool) -> Self {
        Self { is_time_sliced, ..Self::default() }
    }

    pub fn for_claims(admin_access: AdminAccess) -> Self {
        Self { admin_access: Some(admin_access), ..Self::default() }
    }

    fn reported_topology(&self, devices: &Devices) -> Topology {
        let topology = devices.topology.clone().without_mig_instances();
        if self.is_time_sliced {
            topology.with_all_withheld(Withheld::TimeSliced)
        } else {
            topology
        }
    }

    async fn poll(&mut self, kubelet: &Kubelet, devices: &Devices) {
        let assignments = kubelet.assignments().await;
        let has_just_failed =
            self.last_failure.is_some_and(|time| time.elapsed() <= KUBELET_STARTUP_TIME);
        match assignments {
            Ok(_) if self.is_time_sliced => self.tenants = Some(Tenants::new()),
            Ok(mut assignments) => {
                if let Some(admin_access) = &mut self.admin_access {
                    admin_access.remove_monitors(&mut assignments).await;
                }
                let mut listed = group_by_pod(assignments, devices);
                if has_just_failed && let Some(earlier) = self.tenants.take() {
                    listed = with_unlisted(listed, earlier);
                }
                self.tenants = Some(listed);
            }
            Err(error) => {
                if !has_just_failed {
                    tracing::warn!("{error}");
                }
                self.last_failure = Some(Instant::now());
            }
        }
    }
}

fn group_by_pod(assignments: Vec<Assignment>, devices: &Devices) -> Tenants {
    let mut tenants = Tenants::new();
    for assignment in assignments {
        *tenants.entry(assignment.pod).or_default() |= devices.gpu_set(&assignment.ids);
    }
    tenants.retain(|_, gpus| !gpus.is_empty());
    tenants
}

/// Adds to `listed` the earlier tenants whose GPUs no listed pod has.
fn with_unlisted(mut listed: Tenants, earlier: Tenants) -> Tenants {
    let taken = listed.values().fold(GpuSet::EMPTY, |all, &gpus| all | gpus);
    for (pod, gpus) in earlier {
        if (gpus & taken).is_empty() {
            listed.entry(pod).or_insert(gpus);
        }
    }
    listed
}

/// The reporter blocks, so it is moved to another thread for the call and then handed back.
async fn send_report(
    mut reporter: Reporter,
    tenants: &Tenants,
    topology: Topology,
) -> Result<Reporter, Error> {
    reporter.report.tenants =
        tenants.iter().map(|(pod, gpus)| (pod.clone(), gpus.iter().collect())).collect();
    let send = spawn_blocking(move || {
        // A refusal is only logged: pods get their GPUs whatever the service says.
        if let Err(error) = reporter.send_if_due(&topology) {
            tracing::error!("{error}");
        }
        reporter
    });
    send.await.map_err(|error| Error::Failed(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tenants(list: &[(&str, &str)]) -> Tenants {
        list.iter().map(|(pod, gpus)| (pod.to_string(), gpus.parse().unwrap())).collect()
    }

    #[test]
    fn a_starting_kubelet_frees_only_what_it_has_given_again() {
        let merged = with_unlisted(
            tenants(&[("a/new", "1")]),
            tenants(&[("a/old", "0,1"), ("a/unlisted", "2")]),
        );
        assert_eq!(merged, tenants(&[("a/new", "1"), ("a/unlisted", "2")]));
    }
}
