//! Reads the options from environment variables.

use std::time::Duration;

use tightknit_client::{Access, Client, env};

use super::{
    DEFAULT_TIMEOUT, JoinOptions, MAX_RANKS, MAX_TIMEOUT, RendezvousHost, RootAddress, Transport,
};
use crate::Error;

/// An error quotes this much of a bad value.
const MAX_QUOTED_CHARS: usize = 100;

impl JoinOptions {
    /// Reads this process's environment: what `tightknit run` or a grant set, plus `LOCAL_RANK`.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(|name| {
            std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
        })
    }

    /// Reads the same variables from anywhere else.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let variables = Variables(&lookup);
        let host = variables.rendezvous_host()?;
        let size = variables.size()?;
        let RankInfo { rank, local_index, granted_gpus } = variables.rank(size)?;
        let mut options = Self::new(host, &variables.text(env::CLIQUE_SECRET)?, rank, size)?;

        let device =
            variables.optional(env::CUDA_DEVICE, "a CUDA ordinal", |text| text.parse().ok())?;
        options.transport = variables.transport()?;
        if device.is_some() {
            options.gpu = device;
        } else {
            options.granted_gpus = granted_gpus;
            let is_simulated = variables.get(env::SIMULATED).is_some_and(|flag| flag == "1");
            // A simulated GPU is not used, unless the user insists on a transport.
            if !is_simulated || options.transport.is_some() {
                options.gpu = local_index;
            }
        }

        options.link_weights = variables.link_weights(rank)?;
        options.launcher_socket = variables.get(env::RUN_ID).map(|id| env::launcher_socket(&id));
        options.address =
            variables.optional(env::ADDRESS, "an IP address of this host", |ip| ip.parse().ok())?;
        options.timeout = variables.timeout()?;
        Ok(options)
    }
}

struct RankInfo {
    rank: usize,
    /// The number of this process within its container, if that is known.
    local_index: Option<usize>,
    /// How many GPUs the grant gave this container; 0 without a grant.
    granted_gpus: usize,
}

/// The environment, as a function from a variable's name to its value.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn rendezvous_host(&self) -> Result<RendezvousHost, Error> {
        let root = self.optional(env::ROOT, "`host:port` or `@name`", RootAddress::parse)?;
        if let Some(root) = root {
            return Ok(RendezvousHost::Root(root));
        }
        // The URL is checked by itself first, so that its error names the variable.
        let url = self.required(env::URL, "a URL like http://127.0.0.1:7450", |url| {
            Some(Client::with_access(url, Access::default()).ok()?.url())
        })?;
        let client = Client::with_access(&url, Access::from_variables(self.0))
            .map_err(|error| Error::Argument(error.to_string()))?;
        Ok(RendezvousHost::Service { client, clique: self.text(env::CLIQUE)? })
    }

    fn size(&self) -> Result<usize, Error> {
        let variable = self.ours_or_torchruns(env::CLIQUE_SIZE, env::WORLD_SIZE);
        let expected = format!("a number from 1 to {MAX_RANKS}");
        self.required(variable, &expected, |text| {
            text.parse().ok().filter(|size| (1..=MAX_RANKS).contains(size))
        })
    }

    /// torchrun gives the rank itself. A grant lists the container's ranks, and `LOCAL_RANK` picks
    /// one.
    fn rank(&self, size: usize) -> Result<RankInfo, Error> {
        if self.ours_or_torchruns(env::RANKS, env::RANK) == env::RANK {
            let expected = describe_index(size);
            let parse = |text: &str| parse_index(text, size);
            let rank = self.required(env::RANK, &expected, parse)?;
            let local_index = self.optional(env::LOCAL_RANK, &expected, parse)?;
            return Ok(RankInfo { rank, local_index, granted_gpus: 0 });
        }
        let expected = format!("a list of ranks below {size}");
        let ranks: Vec<usize> = self.required(env::RANKS, &expected, |list| {
            list.split(',').map(|text| parse_index(text, size)).collect()
        })?;
        let expected = describe_index(ranks.len());
        let index =
            self.required(env::LOCAL_RANK, &expected, |text| parse_index(text, ranks.len()))?;
        Ok(RankInfo { rank: ranks[index], local_index: Some(index), granted_gpus: ranks.len() })
    }

    /// `None` stands for `auto`, which is the default.
    fn transport(&self) -> Result<Option<Transport>, Error> {
        if self.get(env::TRANSPORT).is_some_and(|name| name.eq_ignore_ascii_case("auto")) {
            return Ok(None);
        }
        self.optional(env::TRANSPORT, "`auto`, `shm`, `tcp` or `nccl`", |name| name.parse().ok())
    }

    fn link_weights(&self, rank: usize) -> Result<Vec<(usize, u32)>, Error> {
        let parse = |text: &str| env::weights_to_lower_ranks(text, rank);
        let weights = self.optional(env::LINK_WEIGHTS, "the value from the grant", parse)?;
        Ok(weights.unwrap_or_default())
    }

    fn timeout(&self) -> Result<Duration, Error> {
        let expected = format!("a number of seconds above 0 and up to {}", MAX_TIMEOUT.as_secs());
        let timeout = self.optional(env::TIMEOUT_SECONDS, &expected, parse_timeout)?;
        Ok(timeout.unwrap_or(DEFAULT_TIMEOUT))
    }

    /// A variable's value without the space around it. An empty variable counts as unset.
    fn get(&self, variable: &str) -> Option<String> {
        let value = self.0(variable)?;
        let value = value.trim();
        if value.is_empty() { None } else { Some(value.to_owned()) }
    }

    /// `ours`, unless only torchrun's variable of that meaning is set.
    fn ours_or_torchruns(&self, ours: &'static str, torchruns: &'static str) -> &'static str {
        if self.get(ours).is_none() && self.get(torchruns).is_some() { torchruns } else { ours }
    }

    /// Parses a variable if it is set. If `parse` gives `None`, the error says what is `expected`.
    fn optional<T>(
        &self,
        variable: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let Some(value) = self.get(variable) else { return Ok(None) };
        if let Some(parsed) = parse(&value) {
            return Ok(Some(parsed));
        }
        let quoted: String = value.chars().take(MAX_QUOTED_CHARS).collect();
        let problem = format!("is {quoted:?}; it must be {expected}");
        Err(Error::Environment { variable, problem })
    }

    fn required<T>(
        &self,
        variable: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<T, Error> {
        self.optional(variable, expected, parse)?.ok_or_else(|| {
            let problem = "is not set; start the ranks with `tightknit run`, or give each its \
                           container's `env` from the grant, plus LOCAL_RANK";
            Error::Environment { variable, problem: problem.into() }
        })
    }

    fn text(&self, variable: &'static str) -> Result<String, Error> {
        self.required(variable, "text", |text| Some(text.to_owned()))
    }
}

/// A number below `count`.
fn parse_index(text: &str, count: usize) -> Option<usize> {
    let index = text.trim().parse().ok()?;
    if index < count { Some(index) } else { None }
}

fn describe_index(count: usize) -> String {
    format!("a number from 0 to {}, one for each process", count - 1)
}

fn parse_timeout(seconds: &str) -> Option<Duration> {
    let timeout = Duration::try_from_secs_f64(seconds.parse().ok()?).ok()?;
    if timeout.is_zero() || timeout > MAX_TIMEOUT { None } else { Some(timeout) }
}
