//! Weight profiles: the built-in ones, and those that a site writes.

use std::collections::BTreeMap;

use crate::error::{Error, excerpt};
use crate::graph::Link;
use crate::link::{HADOOP_SAME_SOCKET, LinkType};
use crate::size_limits::SizeLimits;
use crate::syntax::{self, Scalar};
use crate::text::Text;
use crate::warning::Warning;

/// The highest weight. The sum over all pairs of 128 GPUs then stays exact in a JSON number.
pub(crate) const MAX_WEIGHT: u32 = 1_000_000_000;

/// Several times the number of link types.
const LIMITS: SizeLimits = SizeLimits::values(10_000);

/// A weight profile: what each link type costs. A higher weight is a costlier link.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Weights {
    /// The built-in profile for the link types that the site leaves out.
    base: Base,
    /// The weights that the site's file lists.
    site: BTreeMap<LinkType, u32>,
    /// Whether an unlisted NVLink count takes the weight of the next listed count below it.
    extends_nvlinks: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Base {
    #[default]
    Default,
    Hadoop,
}

impl Weights {
    /// The weights of Hadoop's NVIDIA GPU plugin, extended to any NVLink count.
    pub fn hadoop() -> Self {
        Self { base: Base::Hadoop, ..Self::default() }
    }

    /// Whether these are Hadoop's weights, or a site's on top of them.
    #[doc(hidden)]
    pub fn is_hadoop(&self) -> bool {
        self.base == Base::Hadoop
    }

    /// The built-in profile of that name: `default` or `hadoop`.
    pub fn named(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "default" => Some(Self::default()),
            "hadoop" => Some(Self::hadoop()),
            _ => None,
        }
    }

    /// Reads a site's profile: a YAML map from link names to weights, with an optional `base`
    /// that names the built-in profile for the links it leaves out.
    pub fn parse(input: &[u8]) -> Result<(Self, Vec<Warning>), Error> {
        let text = Text::decode(input)?;
        let entries: Option<BTreeMap<String, Scalar>> = syntax::from_document(&text, &LIMITS)?;
        let mut weights = Self::default();
        let mut has_base = false;
        for (name, Scalar(value)) in entries.unwrap_or_default() {
            if name.eq_ignore_ascii_case("base") {
                weights.base = parse_base(&value)?;
                has_base = true;
            } else {
                weights.add_site_weight(&name, &value)?;
            }
        }
        if has_base {
            return Ok((weights, Vec::new()));
        }
        if weights.site.is_empty() {
            return Err(Error::invalid("weights", "the file is empty; add lines like `NV2: 80`"));
        }
        weights.extends_nvlinks = true;
        let warnings = weights.warn_of_gaps().into_iter().collect();
        Ok((weights, warnings))
    }

    fn add_site_weight(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let mut kinds = vec![name.parse::<LinkType>()?];
        if name.eq_ignore_ascii_case(HADOOP_SAME_SOCKET) {
            kinds.push(LinkType::HostBridge);
        }
        let weight = parse_weight(value).map_err(|problem| Error::invalid(name, problem))?;
        for kind in kinds {
            if let Some(other) = self.site.insert(kind, weight)
                && other != weight
            {
                let problem = format!("{kind} is given both {other} and {weight}; keep one");
                return Err(Error::invalid(name, problem));
            }
        }
        Ok(())
    }

    /// The weight of one link type.
    pub fn weight(&self, kind: LinkType) -> u32 {
        self.site_weight(kind).unwrap_or_else(|| match self.base {
            Base::Default => default_weight(kind),
            Base::Hadoop => hadoop_weight(kind),
        })
    }

    /// The weight of a link by its type and its path, whatever was measured.
    pub(crate) fn weight_of_link(&self, link: Link) -> u32 {
        let weight = self.weight(link.kind()).max(self.weight(link.path()));
        let shares_uplink = link.is_through_host() && link.kind().is_under_switch();
        // Hadoop's weights already rank a switch below every other path.
        if !shares_uplink || self.base == Base::Hadoop {
            return weight;
        }
        // NCCL sends such a pair's data up to the CPU and down again, and books each direction's
        // bandwidth on every link of the way (`ncclTopoComputePaths`, `followPath`). Both GPUs
        // send over one uplink, so each gets half of what the path through the host carries.
        let halved = 2 * self.weight(link.path());
        weight.max(halved).min(MAX_WEIGHT)
    }

    fn site_weight(&self, kind: LinkType) -> Option<u32> {
        // The first listed type that is `kind` or worse.
        let (&listed, &weight) = self.site.range(kind..).next()?;
        let applies = listed == kind || (self.extends_nvlinks && listed.nvlinks() > 0);
        applies.then_some(weight)
    }

    /// Names the link types that keep their default weights. A site's scale may be far from the
    /// default's, so mixing the two must not go unnoticed.
    fn warn_of_gaps(&self) -> Option<Warning> {
        let gaps: Vec<String> = LinkType::all()
            .filter(|&kind| self.site_weight(kind).is_none())
            .map(|kind| kind.to_string())
            .collect();
        if gaps.is_empty() {
            return None;
        }
        Some(Warning::new(format!(
            "the weights leave out {}, so those keep the `default` profile's; \
             list them, or add `base: default` or `base: hadoop`",
            gaps.join(", ")
        )))
    }
}

fn parse_base(name: &str) -> Result<Base, Error> {
    let Some(profile) = Weights::named(name) else {
        let problem = format!("`{}` is not `default` or `hadoop`", excerpt(name));
        return Err(Error::invalid("base", problem));
    };
    Ok(profile.base)
}

/// The microseconds that a gigabyte takes. `docs/weights.md` derives the bandwidths.
fn default_weight(kind: LinkType) -> u32 {
    let gigabytes_per_second = match kind {
        LinkType::NvLink(count) => 20 * u32::from(count.get()),
        LinkType::SingleSwitch => 12,
        LinkType::MultiSwitch => 11,
        LinkType::HostBridge => 10,
        LinkType::SameSocket => 8,
        LinkType::CrossSocket => 6,
    };
    microseconds_per_gigabyte(1000 * gigabytes_per_second)
}

/// The weight of a bandwidth, rounded to the nearest whole number.
fn microseconds_per_gigabyte(megabytes_per_second: u32) -> u32 {
    (1_000_000_000 + megabytes_per_second / 2) / megabytes_per_second
}

fn hadoop_weight(kind: LinkType) -> u32 {
    match kind {
        LinkType::NvLink(count) => 100 - 10 * u32::from(count.get().min(9)),
        LinkType::HostBridge | LinkType::SameSocket => 200,
        LinkType::CrossSocket => 300,
        LinkType::SingleSwitch => 600,
        LinkType::MultiSwitch => 1200,
    }
}

/// Checks one weight; the error says what is wrong with it.
pub(crate) fn parse_weight(value: &str) -> Result<u32, String> {
    let fault = match value.trim().parse::<f64>() {
        Ok(number) if number < 0.0 => "is negative",
        Ok(number) if number > f64::from(MAX_WEIGHT) => "is too large",
        Ok(number) if number.fract() == 0.0 => return Ok(number as u32),
        _ => "is not a whole number",
    };
    Err(format!(
        "the weight `{}` {fault}; use a whole number from 0 to {MAX_WEIGHT}",
        excerpt(value)
    ))
}
