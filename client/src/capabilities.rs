//! What an agent can do, so that the service never sends an agent what it cannot handle.
//!
//! An agent states its capabilities in a header of each report and each request for work. They are
//! not in the report's body, because release 0.1.0 of the service refuses an unknown field there.
//!
//! To add a field to [`Launch`]:
//!
//! 1. Give the field `#[serde(default, skip_serializing_if = …)]`, so that a launch which does not
//!    use the field still reads at every agent.
//! 2. Name a capability for the field here, and add the name to [`CURRENT`].
//! 3. Have [`required_by`] ask for the capability when the field is used.

use std::collections::BTreeSet;
use std::fmt;

use crate::Launch;

const LAUNCH_DIRECTORY: &str = "launch.directory";
const LAUNCH_ENV: &str = "launch.env";
const LAUNCH_GRACE_SECONDS: &str = "launch.grace_seconds";
/// The agent runs the tasks of jobs, reports their exits, and sends their logs.
const JOBS: &str = "jobs";
/// The agent runs the tests of measurements, and checks a job's nodes.
const MEASURE: &str = "measure";

/// The capabilities of release 0.1.0, whose agents state none. This list never changes.
const BASELINE: &[&str] = &[LAUNCH_DIRECTORY, LAUNCH_ENV, LAUNCH_GRACE_SECONDS];
/// The capabilities of this version's agents.
const CURRENT: &[&str] = &[JOBS, MEASURE, LAUNCH_DIRECTORY, LAUNCH_ENV, LAUNCH_GRACE_SECONDS];

/// The longest list that an agent may state. The service stores the list for each node.
const MAX_LIST_BYTES: usize = 4096;

/// The names of the things that an agent can do. A name that this version does not know is kept.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Capabilities(BTreeSet<String>);

impl Capabilities {
    /// The header in which an agent states its capabilities, comma-separated.
    pub const HEADER: &str = "tightknit-capabilities";

    /// The capabilities of this version's agents.
    pub fn current() -> Self {
        Self::from_names(CURRENT.iter().copied())
    }

    /// The capabilities of an agent that states none.
    pub fn baseline() -> Self {
        Self::from_names(BASELINE.iter().copied())
    }

    /// The capabilities with these names.
    pub fn from_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        Self(names.into_iter().map(String::from).collect())
    }

    /// Reads the value of [`Self::HEADER`]. The error says what a valid value looks like.
    pub fn parse(list: &str) -> Result<Self, String> {
        let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
        if list.len() > MAX_LIST_BYTES || !names.clone().all(is_valid_name) {
            return Err(format!(
                "Tightknit-Capabilities must be comma-separated names of letters, digits, `.`, \
                 `_` and `-`, at most {MAX_LIST_BYTES} bytes in all"
            ));
        }
        Ok(Self::from_names(names))
    }

    /// The names, for storing.
    pub fn into_names(self) -> BTreeSet<String> {
        self.0
    }

    /// Whether the agent can run the tasks of jobs.
    pub fn runs_jobs(&self) -> bool {
        self.0.contains(JOBS)
    }

    /// Whether the agent can run the tests of measurements.
    pub fn measures(&self) -> bool {
        self.0.contains(MEASURE)
    }

    /// The capabilities that a launch needs and that are not among these.
    pub fn missing_for(&self, launch: &Launch) -> Vec<&'static str> {
        let mut missing = required_by(launch);
        missing.retain(|&name| !self.0.contains(name));
        missing
    }
}

/// Writes the value of [`Capabilities::HEADER`].
impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<&str> = self.0.iter().map(String::as_str).collect();
        f.write_str(&names.join(","))
    }
}

/// The capabilities that an agent needs to run a launch as it is written.
fn required_by(launch: &Launch) -> Vec<&'static str> {
    // The pattern names every field, so a new field fails to compile until it is handled here.
    let Launch { command: _, env, directory, grace_seconds } = launch;
    let mut required = Vec::new();
    if directory.is_some() {
        required.push(LAUNCH_DIRECTORY);
    }
    if !env.is_empty() {
        required.push(LAUNCH_ENV);
    }
    if grace_seconds.is_some() {
        required.push(LAUNCH_GRACE_SECONDS);
    }
    required
}

fn is_valid_name(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn launch_with_every_field() -> Launch {
        Launch {
            command: vec!["true".into()],
            env: [("A".into(), "1".into())].into(),
            directory: Some("/".into()),
            grace_seconds: Some(1),
        }
    }

    #[test]
    fn a_launch_needs_a_capability_for_each_field_that_it_uses() {
        let none = Capabilities::from_names([]);
        assert!(none.missing_for(&Launch::default()).is_empty());
        assert_eq!(none.missing_for(&launch_with_every_field()), BASELINE);
        assert!(Capabilities::current().missing_for(&launch_with_every_field()).is_empty());
    }

    /// An agent of release 0.1.0 cannot read any work that has a launch with another field.
    #[test]
    fn a_launch_that_uses_no_new_field_is_written_as_in_the_first_release() {
        let expected = json!({"command": [], "env": {}, "directory": null, "grace_seconds": null});
        assert_eq!(json!(Launch::default()), expected);
    }

    #[test]
    fn a_list_keeps_unknown_names_and_refuses_other_text() {
        let parsed = Capabilities::parse(" launch.env, ,measure ").unwrap();
        assert_eq!(parsed.to_string(), "launch.env,measure");
        assert!(Capabilities::parse("launch env").is_err());
        assert!(Capabilities::parse(&"a".repeat(MAX_LIST_BYTES + 1)).is_err());
    }
}
