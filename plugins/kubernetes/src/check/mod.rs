//! `tightknit kube check`: what will not work on a cluster, and the chart's value that mends it.
//!
//! `values` has the chart's settings, and `cluster` reads the rest from the API server. `rules`
//! compares the two, and does no I/O. The check changes nothing: its only writes are dry runs.

mod cluster;
mod reader;
mod rules;
mod values;

use serde::Serialize;
use serde_json::Value;

use crate::api_server;
use crate::error::Error;
use cluster::{Cluster, Release};
use reader::Reader;
use values::Values;
pub use values::parse_assignments;

/// A check of one release of the chart, which need not be installed.
#[derive(Debug)]
pub struct Check {
    /// The release's namespace.
    pub namespace: String,
    /// The release's name.
    pub release: String,
    /// Values of the chart, which override the installed ones and each other in this order.
    pub overrides: Vec<Value>,
}

/// What a check has found.
#[derive(Debug, Serialize)]
pub struct CheckReport {
    /// Whether the release is installed.
    pub installed: bool,
    /// Whether the release's GPUs are simulated.
    pub simulated: bool,
    /// How many nodes the chart takes for GPU nodes.
    pub gpu_nodes: usize,
    /// The problems, with the faults first.
    pub problems: Vec<Problem>,
}

/// Something that will not work, or may not.
#[derive(Debug, Serialize)]
pub struct Problem {
    /// A name for scripts, such as `runtime-class`.
    pub name: &'static str,
    /// Whether the problem is certain.
    pub severity: Severity,
    /// What will not work, and why.
    pub summary: String,
    /// The values that mend it, as Helm's `--set` takes them.
    pub set: Vec<String>,
    /// What else there is to do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
}

/// How certain a problem is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something will not work.
    Fault,
    /// It depends on something that the API server does not show.
    Warning,
}

impl Problem {
    fn fault(name: &'static str, summary: impl Into<String>) -> Self {
        let severity = Severity::Fault;
        Self { name, severity, summary: summary.into(), set: Vec::new(), advice: None }
    }

    fn warning(name: &'static str, summary: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::fault(name, summary) }
    }

    fn set(mut self, assignment: impl Into<String>) -> Self {
        self.set.push(assignment.into());
        self
    }

    fn advise(mut self, advice: impl Into<String>) -> Self {
        self.advice = Some(advice.into());
        self
    }
}

impl Check {
    /// Reads the cluster. A part that the caller may not read becomes a warning.
    pub async fn run(self) -> Result<CheckReport, Error> {
        for (flag, name) in [("--namespace", &self.namespace), ("--release", &self.release)] {
            if !api_server::is_object_name(name) {
                let rule = "takes a name of letters, digits, dots and hyphens";
                return Err(Error::Settings(format!("{flag} {rule}")));
            }
        }
        // Bad values are refused before any call.
        Values::merged(&self.overrides)?;

        let release = Release { namespace: self.namespace, name: self.release };
        let mut reader = Reader::new(api_server::connect().await?);
        let (cluster, values) = Cluster::read(&mut reader, release, &self.overrides).await?;
        let mut problems = rules::problems(&cluster, &values);
        for failure in reader.into_failures() {
            let advice = "run the check with the rights of whoever installs the chart";
            problems.push(Problem::warning("not-checked", failure).advise(advice));
        }
        problems.sort_by_key(|problem| problem.severity);
        Ok(CheckReport {
            installed: cluster.install.is_some(),
            simulated: values.simulated.enabled,
            gpu_nodes: rules::gpu_nodes(&cluster, &values).len(),
            problems,
        })
    }
}
