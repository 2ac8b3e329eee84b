//! Who a caller is, and what the caller may do.

mod authenticator;
mod caller;
mod origin;
mod role;
mod tokens;

pub(crate) use authenticator::authenticate;
pub use authenticator::{Authenticator, Identification};
pub(crate) use caller::{Authentication, Caller};
pub(crate) use origin::OriginGuard;
pub use role::Role;
pub(crate) use tokens::Tokens;
pub use tokens::issue_token;
