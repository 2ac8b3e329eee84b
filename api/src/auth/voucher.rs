//! Tokens that another system has issued.

use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;

use axum::http::HeaderMap;

use super::tokens::{Identity, bearer};
use super::{Authentication, Caller, Role};
use crate::problem::Problem;

/// The name and role of a token's holder, `None` if it is nobody's, or why that cannot be told now.
pub type Verdict = Result<Option<(String, Role)>, String>;

/// Is asked about each token that the file of tokens lacks.
pub trait Voucher: Debug + Send + Sync {
    /// Who holds this token. It must answer within a few seconds.
    fn identify<'a>(&'a self, token: &'a str)
    -> Pin<Box<dyn Future<Output = Verdict> + Send + 'a>>;
}

impl Authentication {
    pub async fn or_vouched_by(
        self,
        voucher: Option<&dyn Voucher>,
        headers: &HeaderMap,
    ) -> Result<Self, Problem> {
        let Some((voucher, token)) = voucher.filter(|_| self.0.is_err()).zip(bearer(headers))
        else {
            return Ok(self);
        };
        let holder = voucher.identify(token).await.map_err(|cause| Problem::unavailable(&cause))?;
        let caller =
            |(name, role)| Caller(Some(Arc::new(Identity { name, role, queues: Vec::new() })));
        Ok(holder.map_or(self, |holder| Self(Ok(caller(holder)))))
    }
}
