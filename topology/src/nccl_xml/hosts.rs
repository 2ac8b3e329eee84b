//! Picks one host from a dump that has several. NCCL tells them apart by `host_hash`.

use std::collections::BTreeSet;

use crate::error::{Error, excerpt};

/// An NVL72 rack has 18 hosts, and a message names them all.
const MAX_HOSTS_SHOWN: usize = 18;

pub(super) struct Hosts {
    /// The hash that the user gave, or else the first in the file.
    chosen: Option<String>,
    is_given: bool,
    seen: BTreeSet<String>,
}

impl Hosts {
    pub fn new(given: Option<&str>) -> Self {
        Self { chosen: given.map(normalised), is_given: given.is_some(), seen: BTreeSet::new() }
    }

    /// Whether an element with this `host_hash` is to be read. One that has none always is.
    pub fn is_chosen(&mut self, hash: Option<&str>) -> bool {
        let Some(hash) = hash.map(normalised) else { return true };
        let is_chosen = *self.chosen.get_or_insert_with(|| hash.clone()) == hash;
        self.seen.insert(hash);
        is_chosen
    }

    /// Refuses a file that lacks the given host, or that has several when none is given.
    pub fn check(&self) -> Result<(), Error> {
        let Some(chosen) = &self.chosen else { return Ok(()) };
        let problem = if self.seen.is_empty() {
            "it has no `host_hash`, so it is of one host; drop --host".into()
        } else if !self.seen.contains(chosen) {
            format!("it has no host {}; its hosts are {}", excerpt(chosen), self.listed())
        } else if self.seen.len() > 1 && !self.is_given {
            format!(
                "it holds {} hosts ({}); read one with `tightknit topo FILE --host {}`",
                self.seen.len(),
                self.listed(),
                excerpt(chosen)
            )
        } else {
            return Ok(());
        };
        Err(Error::invalid("NCCL's XML", problem))
    }

    fn listed(&self) -> String {
        let shown = self.seen.iter().take(MAX_HOSTS_SHOWN);
        let mut shown: Vec<String> = shown.map(|hash| excerpt(hash)).collect();
        if self.seen.len() > MAX_HOSTS_SHOWN {
            shown.push("…".into());
        }
        shown.join(", ")
    }
}

/// A hash in lower case and with its `0x`, which a user may leave out.
fn normalised(hash: &str) -> String {
    format!("0x{}", hash.to_ascii_lowercase().trim_start_matches("0x"))
}
