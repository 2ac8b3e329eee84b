//! Checks of the text that callers give, which ends up in tables, messages and logs.

use std::collections::BTreeMap;

use super::limits::{MAX_LABELS, MAX_NAME_BYTES, MAX_TENANT_NAME_BYTES};
use super::names::NodeName;
use super::refusal::Refusal;

impl NodeName {
    /// Checks a name.
    pub fn new(name: &str) -> Result<Self, Refusal> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let is_valid = name.len() <= MAX_NAME_BYTES
            && name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(is_allowed);
        if !is_valid {
            return Err(Refusal::BadNodeName);
        }
        Ok(Self(name.into()))
    }
}

fn is_one_line(text: &str, max_bytes: usize) -> bool {
    text.len() <= max_bytes && !text.contains(char::is_control)
}

/// Checks free text. `field` is what a refusal calls the text.
pub(crate) fn check_text(field: &str, text: &str) -> Result<(), Refusal> {
    if !is_one_line(text, MAX_NAME_BYTES) {
        let problem = format!("{field} must be one line of at most {MAX_NAME_BYTES} bytes");
        return Err(Refusal::Invalid(problem));
    }
    Ok(())
}

pub(super) fn check_tenant_name(name: &str) -> Result<(), Refusal> {
    if name.is_empty() || !is_one_line(name, MAX_TENANT_NAME_BYTES) {
        return Err(Refusal::bad_tenant_name());
    }
    Ok(())
}

pub(super) fn check_tenant_uid(uid: &str) -> Result<(), Refusal> {
    if !is_one_line(uid, MAX_NAME_BYTES) {
        return Err(Refusal::bad_tenant_uid());
    }
    Ok(())
}

pub(super) fn check_labels(labels: &BTreeMap<String, String>) -> Result<(), Refusal> {
    if labels.len() > MAX_LABELS {
        return Err(Refusal::Invalid(format!("there are over {MAX_LABELS} labels, the limit")));
    }
    for (name, value) in labels {
        if name.is_empty() || name.contains(['=', ',', ' ']) {
            let problem = "a label needs a name, without `=`, `,` or spaces";
            return Err(Refusal::Invalid(problem.into()));
        }
        check_text("a label's name", name)?;
        check_text("a label's value", value)?;
    }
    Ok(())
}
