//! What a request can require or prefer.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A condition on the links within each container.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Require {
    /// The container's GPUs are connected over NVLink.
    Nvlink,
    /// No pair's link crosses CPU sockets.
    Socket,
}

/// The part of the cluster that contains all the GPUs of an allocation, tightest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Level {
    /// NVLinks connect the GPUs, within a node or in an NVLink domain.
    Nvlink,
    /// One node.
    Node,
    /// One rack.
    Rack,
    /// One spine.
    Spine,
}

/// Conditions on an allocation's GPUs. In JSON, one word stands for `links` or `level` alone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(remote = "Self", default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Conditions {
    /// The links within each container. Valid only in `require`: the best links are always
    /// preferred.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub links: Option<Require>,
    /// All GPUs lie within this level, or a tighter one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<Level>,
    /// Words that the GPU model's name contains, ignoring case: `h100` matches `NVIDIA H100 80GB
    /// HBM3`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Each GPU has at least this much memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u32>,
    /// Each GPU reaches a NIC through PCIe switches alone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub near_nic: bool,
    /// The nodes have an agent that starts ranks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub launcher: bool,
    /// No node is one that was measured slow.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub not_slow: bool,
    /// The nodes have all of these labels.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl From<Require> for Conditions {
    fn from(links: Require) -> Self {
        Self { links: Some(links), ..Self::default() }
    }
}

impl From<Level> for Conditions {
    fn from(level: Level) -> Self {
        Self { level: Some(level), ..Self::default() }
    }
}

// `remote = "Self"` turns the derived code into inherent functions, which these two impls call.
impl Serialize for Conditions {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, output)
    }
}

impl<'de> Deserialize<'de> for Conditions {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(WordOrObject)
    }
}

/// One word, or several conditions.
#[cfg(feature = "openapi")]
#[derive(Serialize, utoipa::ToSchema)]
#[serde(untagged)]
#[allow(dead_code, reason = "it only describes what `WordOrObject` reads")]
pub(crate) enum Condition {
    Word(Word),
    Several(Conditions),
}

/// A condition given as one word.
#[cfg(feature = "openapi")]
#[derive(Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
#[allow(dead_code, reason = "it only describes what `WordOrObject` reads")]
pub(crate) enum Word {
    Nvlink,
    Socket,
    Node,
    Rack,
    Spine,
}

/// Reads [`Conditions`] from one word or from an object.
struct WordOrObject;

impl<'de> Visitor<'de> for WordOrObject {
    type Value = Conditions;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a word such as "nvlink", or an object such as {"model": "H100"}"#)
    }

    fn visit_str<E: de::Error>(self, word: &str) -> Result<Conditions, E> {
        match word {
            "nvlink" => Ok(Require::Nvlink.into()),
            "socket" => Ok(Require::Socket.into()),
            "node" => Ok(Level::Node.into()),
            "rack" => Ok(Level::Rack.into()),
            "spine" => Ok(Level::Spine.into()),
            _ => Err(E::unknown_variant(word, &["nvlink", "socket", "node", "rack", "spine"])),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Conditions, A::Error> {
        Conditions::deserialize(MapAccessDeserializer::new(fields))
    }
}
