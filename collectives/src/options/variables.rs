//! Options from environment variables.

use std::time::Duration;

use tightknit_client::{Access, Client, env};

use super::{DEFAULT_TIMEOUT, JoinOptions, MAX_TIMEOUT, Venue};
use crate::Error;
use crate::rendezvous::MAX_RANKS;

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
        let venue = match variables.optional(env::ROOT, "`host:port` or `@name`", Venue::root)? {
            Some(root) => root,
            None => Venue::Service {
                client: {
                    let is_url = |url: &str| Client::with_access(url, Access::default()).ok();
                    let url = variables
                        .required(env::URL, "a URL like http://127.0.0.1:7450", is_url)?
                        .url();
                    Client::with_access(&url, Access::from_variables(&lookup))
                        .map_err(|error| Error::Argument(error.to_string()))?
                },
                clique: variables.text(env::CLIQUE)?,
            },
        };
        let size = variables.required(
            variables.first_set(env::CLIQUE_SIZE, env::WORLD_SIZE),
            &format!("a number from 1 to {MAX_RANKS}"),
            |size| size.parse().ok().filter(|size| (1..=MAX_RANKS).contains(size)),
        )?;
        let (rank, local_index, granted_gpus) = variables.rank(size)?;
        let mut options = Self::new(venue, &variables.text(env::CLIQUE_SECRET)?, rank, size)?;

        let is_simulated = variables.get(env::SIMULATED).is_some_and(|flag| flag == "1");
        let device = variables
            .optional(env::CUDA_DEVICE, "a CUDA ordinal", |ordinal| ordinal.parse().ok())?;
        let transport =
            variables.optional(env::TRANSPORT, "`auto`, `shm`, `tcp` or `nccl`", |name| {
                name.parse().ok().map(Some).or(name.eq_ignore_ascii_case("auto").then_some(None))
            })?;
        options.transport = transport.flatten();
        options.gpu =
            device.or(local_index.filter(|_| !is_simulated || options.transport.is_some()));
        options.granted_gpus = if device.is_some() { 0 } else { granted_gpus };
        options.link_weights = variables
            .optional(env::LINK_WEIGHTS, "the value from the grant", |text| {
                env::weights_to_lower_ranks(text, rank)
            })?
            .unwrap_or_default();
        options.launcher = variables.get(env::RUN_ID).map(|run_id| env::launcher_socket(&run_id));
        options.address =
            variables.optional(env::ADDRESS, "an IP address of this host", |ip| ip.parse().ok())?;
        let seconds = format!("a number of seconds above 0 and up to {}", MAX_TIMEOUT.as_secs());
        let timeout = variables.optional(env::TIMEOUT_SECONDS, &seconds, |seconds| {
            let timeout = Duration::try_from_secs_f64(seconds.parse().ok()?).ok()?;
            (!timeout.is_zero() && timeout <= MAX_TIMEOUT).then_some(timeout)
        })?;
        Ok(options.with_timeout(timeout.unwrap_or(DEFAULT_TIMEOUT)))
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// This process's rank, its local index, and how many GPUs its grant has here.
    fn rank(&self, size: usize) -> Result<(usize, Option<usize>, usize), Error> {
        let below = |limit: usize| {
            move |number: &str| number.trim().parse().ok().filter(|&number| number < limit)
        };
        let indices =
            |count: usize| format!("a number from 0 to {}, one for each process", count - 1);
        if self.first_set(env::RANKS, env::RANK) == env::RANK {
            let rank = self.required(env::RANK, &indices(size), below(size))?;
            return Ok((rank, self.optional(env::LOCAL_RANK, &indices(size), below(size))?, 0));
        }
        let ranks: Vec<usize> =
            self.required(env::RANKS, &format!("a list of ranks below {size}"), |list| {
                list.split(',').map(below(size)).collect()
            })?;
        let local_index =
            self.required(env::LOCAL_RANK, &indices(ranks.len()), below(ranks.len()))?;
        Ok((ranks[local_index], Some(local_index), ranks.len()))
    }

    fn get(&self, variable: &str) -> Option<String> {
        self.0(variable).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// `ours`, unless only torchrun's variable of that meaning is set.
    fn first_set(&self, ours: &'static str, torchruns: &'static str) -> &'static str {
        if self.get(ours).is_none() && self.get(torchruns).is_some() { torchruns } else { ours }
    }

    fn optional<T>(
        &self,
        variable: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let Some(value) = self.get(variable) else { return Ok(None) };
        let problem = || {
            format!("is {:?}; it must be {expected}", String::from_iter(value.chars().take(100)))
        };
        parse(&value).map(Some).ok_or_else(|| Error::Environment { variable, problem: problem() })
    }

    fn required<T>(
        &self,
        variable: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<T, Error> {
        let problem = "is not set; start the ranks with `tightknit run`, or give each its container's `env` \
                       from the grant, plus LOCAL_RANK";
        self.optional(variable, expected, parse)?
            .ok_or(Error::Environment { variable, problem: problem.into() })
    }

    fn text(&self, variable: &'static str) -> Result<String, Error> {
        self.required(variable, "text", |text| Some(text.to_owned()))
    }
}
