//! The requests and replies of etcd's JSON gateway that the store uses.
//!
//! The gateway writes bytes in base64 and 64-bit numbers as strings, and leaves out each field that
//! is zero, false or empty.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::{DeserializeOwned, Error, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The body of a call to the gateway.
pub(super) trait Request: Serialize {
    /// The call's path, after `/v3/`.
    const PATH: &str;
    type Reply: DeserializeOwned;
}

/// A key or a value.
#[derive(Clone, Default)]
pub(super) struct Bytes(pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = String::deserialize(input)?;
        BASE64_STANDARD.decode(text).map(Self).map_err(Error::custom)
    }
}

/// A revision, the id of a lease, or a number of seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Int64(pub i64);

impl Serialize for Int64 {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for Int64 {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        /// Protobuf's JSON allows both forms.
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Form {
            Text(String),
            Number(i64),
        }

        match Form::deserialize(input)? {
            Form::Text(text) => text.parse().map(Self).map_err(Error::custom),
            Form::Number(number) => Ok(Self(number)),
        }
    }
}

/// The part that all replies have.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Header {
    /// etcd's revision when it replied. Each write raises the revision.
    pub revision: Int64,
}

/// Reads one key, or the keys from `key` up to but not including `range_end`.
#[derive(Serialize)]
pub(super) struct Range {
    pub key: Bytes,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range_end: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<usize>,
    /// Reads the keys as they were at this revision, and not as they are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<Int64>,
}

impl Range {
    pub fn one_key(key: Bytes) -> Self {
        Self { key, range_end: None, limit: None, revision: None }
    }
}

impl Request for Range {
    const PATH: &str = "kv/range";
    type Reply = RangeReply;
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct RangeReply {
    pub header: Header,
    pub kvs: Vec<KeyValue>,
    /// Whether the limit cut the range short.
    pub more: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct KeyValue {
    pub key: Bytes,
    pub value: Bytes,
    pub create_revision: Int64,
    /// The lease with which the key expires.
    pub lease: Int64,
}

/// Runs the operations as one, if the condition holds.
#[derive(Serialize)]
pub(super) struct Transaction {
    pub compare: [Condition; 1],
    pub success: Vec<Operation>,
}

impl Request for Transaction {
    const PATH: &str = "kv/txn";
    type Reply = TransactionReply;
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct TransactionReply {
    pub header: Header,
    /// Whether the condition held.
    pub succeeded: bool,
}

/// Says that a key was created, or last written, at a revision. Both are 0 for an absent key.
#[derive(Serialize)]
#[serde(tag = "target")]
pub(super) enum Condition {
    #[serde(rename = "CREATE")]
    CreatedAt { key: Bytes, create_revision: Int64 },
    #[serde(rename = "MOD")]
    LastWrittenAt { key: Bytes, mod_revision: Int64 },
}

#[derive(Serialize)]
pub(super) enum Operation {
    #[serde(rename = "request_range")]
    Read(Range),
    #[serde(rename = "request_put")]
    Put(Put),
    #[serde(rename = "request_delete_range")]
    Delete {
        key: Bytes,
        #[serde(skip_serializing_if = "Option::is_none")]
        range_end: Option<Bytes>,
    },
}

#[derive(Default, Serialize)]
pub(super) struct Put {
    pub key: Bytes,
    /// In base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease: Option<Int64>,
    /// Keeps the value that the key has.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ignore_value: bool,
    /// Keeps the lease that the key has.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ignore_lease: bool,
}

/// Drops the history of all keys before a revision.
#[derive(Serialize)]
pub(super) struct Compact {
    pub revision: Int64,
}

impl Request for Compact {
    const PATH: &str = "kv/compaction";
    type Reply = IgnoredAny;
}

#[derive(Serialize)]
pub(super) struct GrantLease {
    #[serde(rename = "TTL")]
    pub seconds: u64,
}

impl Request for GrantLease {
    const PATH: &str = "lease/grant";
    type Reply = Lease;
}

#[derive(Serialize)]
pub(super) struct RenewLease {
    #[serde(rename = "ID")]
    pub id: Int64,
}

impl Request for RenewLease {
    const PATH: &str = "lease/keepalive";
    type Reply = Streamed<Lease>;
}

#[derive(Serialize)]
pub(super) struct RevokeLease {
    #[serde(rename = "ID")]
    pub id: Int64,
}

impl Request for RevokeLease {
    const PATH: &str = "lease/revoke";
    type Reply = IgnoredAny;
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Lease {
    #[serde(rename = "ID")]
    pub id: Int64,
    /// 0 or less if the lease has expired.
    #[serde(rename = "TTL")]
    pub seconds_left: Int64,
}

/// The one message of a reply that is a stream in gRPC.
#[derive(Deserialize)]
pub(super) struct Streamed<T> {
    #[serde(default)]
    pub result: T,
}

#[derive(Serialize)]
pub(super) struct LogIn {
    pub name: String,
    pub password: String,
}

impl Request for LogIn {
    const PATH: &str = "auth/authenticate";
    type Reply = LogInReply;
}

#[derive(Deserialize)]
pub(super) struct LogInReply {
    pub token: Option<String>,
}

/// The fields of a reply that tell of a failure.
#[derive(Deserialize)]
pub(super) struct ErrorReply {
    pub error: Option<ErrorField>,
    pub message: Option<String>,
    #[serde(default)]
    pub code: i64,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum ErrorField {
    /// A stream, such as a lease's renewals, has its status one level down.
    Status(Status),
    /// A copy of the reply's `message`.
    Message(IgnoredAny),
}

/// A gRPC status.
#[derive(Deserialize)]
pub(super) struct Status {
    pub message: Option<String>,
    #[serde(default, alias = "grpc_code")]
    pub code: i64,
}

impl ErrorReply {
    pub fn into_status(self) -> Status {
        match self.error {
            Some(ErrorField::Status(status)) => status,
            _ => Status { message: self.message, code: self.code },
        }
    }
}
