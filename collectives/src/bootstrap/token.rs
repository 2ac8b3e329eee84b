//! Makes and compares the random tokens that serve as keys and names.

use subtle::ConstantTimeEq;

use crate::Error;

pub(super) fn random_token() -> Result<String, Error> {
    tightknit_client::shared::random_token().map_err(Error::host("get random bytes"))
}

/// Compares two secrets in a time that does not depend on their content.
pub(super) fn secrets_match(given: &str, expected: &str) -> bool {
    given.as_bytes().ct_eq(expected.as_bytes()).into()
}
