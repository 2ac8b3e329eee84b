//! The kinds of event as a type. On the wire a kind is text, so that a service can add kinds.

use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

use crate::Event;

/// What an [`Event`] says has happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    /// An allocation began to wait.
    Queued,
    /// An allocation got its GPUs.
    Granted,
    /// An allocation was given notice to leave.
    Notice,
    /// An allocation's notice was withdrawn.
    NoticeWithdrawn,
    /// One of an allocation's GPUs became faulty.
    Fault,
    /// A command was launched on an allocation.
    Launched,
    /// An allocation moved to the GPUs that the kubelet gave its pods.
    Moved,
    /// An allocation's lease or run time ran out.
    Expired,
    /// An allocation's notice ran out.
    Preempted,
    /// An allocation ended.
    Released,
    /// A node was added, or got a new topology.
    NodeRegistered,
    /// A node's settings or owner changed.
    NodeChanged,
    /// A node was removed.
    NodeRemoved,
    /// A GPU became faulty.
    GpuFaulty,
    /// A GPU is no longer faulty.
    GpuHealthy,
    /// A link of a node was measured slow.
    LinkSlow,
    /// A slow link of a node measured well again.
    LinkCleared,
    /// A node's agent stopped reporting.
    AgentSilent,
    /// A node's agent began to report.
    AgentReporting,
    /// A pod or YARN container got GPUs from the node's owner.
    TenantCame,
    /// A pod or YARN container gave its GPUs back.
    TenantLeft,
    /// The queues were replaced.
    QueuesReplaced,
    /// The domains were replaced.
    DomainsReplaced,
    /// The store was restored from a backup.
    Restored,
    /// A job or an array was submitted.
    JobSubmitted,
    /// An attempt of a job began.
    JobStarted,
    /// An attempt ended, and its job went back in line.
    JobRequeued,
    /// A job or an array was cancelled, or got another priority.
    JobChanged,
    /// An attempt used more GPU memory than its fraction allows.
    JobOveruse,
    /// A job ended.
    JobEnded,
    /// An allocation got another priority.
    PriorityChanged,
}

impl EventKind {
    /// The kind of an event; `None` for a kind that only a newer service has.
    pub fn of(event: &Event) -> Option<Self> {
        Self::deserialize(StrDeserializer::<Error>::new(&event.kind)).ok()
    }

    /// The text of [`Event::kind`].
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Granted => "granted",
            Self::Notice => "notice",
            Self::NoticeWithdrawn => "notice_withdrawn",
            Self::Fault => "fault",
            Self::Launched => "launched",
            Self::Moved => "moved",
            Self::Expired => "expired",
            Self::Preempted => "preempted",
            Self::Released => "released",
            Self::NodeRegistered => "node_registered",
            Self::NodeChanged => "node_changed",
            Self::NodeRemoved => "node_removed",
            Self::GpuFaulty => "gpu_faulty",
            Self::GpuHealthy => "gpu_healthy",
            Self::LinkSlow => "link_slow",
            Self::LinkCleared => "link_cleared",
            Self::AgentSilent => "agent_silent",
            Self::AgentReporting => "agent_reporting",
            Self::TenantCame => "tenant_came",
            Self::TenantLeft => "tenant_left",
            Self::QueuesReplaced => "queues_replaced",
            Self::DomainsReplaced => "domains_replaced",
            Self::Restored => "restored",
            Self::JobSubmitted => "job_submitted",
            Self::JobStarted => "job_started",
            Self::JobRequeued => "job_requeued",
            Self::JobChanged => "job_changed",
            Self::JobOveruse => "job_overuse",
            Self::JobEnded => "job_ended",
            Self::PriorityChanged => "priority_changed",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_kind_reads_back_and_an_unknown_one_is_none() {
        let kind_of = |text: &str| EventKind::of(&Event { kind: text.into(), ..Event::default() });
        for kind in [EventKind::Granted, EventKind::NoticeWithdrawn, EventKind::GpuFaulty] {
            assert_eq!(kind_of(kind.as_str()), Some(kind));
        }
        assert_eq!(kind_of("from_a_newer_service"), None);
    }
}
