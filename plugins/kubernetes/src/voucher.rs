//! Lets the service know nodes and the controller by their pod-bound ServiceAccount tokens.

use std::collections::HashMap;
use std::fmt;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::Api;
use tightknit_api::Role;
use tightknit_api::shared::{Verdict, Voucher};
use tokio::sync::Semaphore;

use crate::{Error, api_server};

/// A token for the API server itself is of no use here, nor ours there.
const AUDIENCE: &str = "tightknit";
const NODE_CLAIM: &str = "authentication.kubernetes.io/node-name";
const MAX_TOKEN_BYTES: usize = 8 << 10;
/// A deleted pod's token works for this long.
const TRUST_TIME: Duration = Duration::from_secs(60);
/// While the API server is down, a known token works for this long, so that nodes do not all fall silent.
const OUTAGE_TIME: Duration = Duration::from_secs(900);
const MAX_REVIEWS: usize = 32;

type Identity = (String, Role);

/// Asks Kubernetes whose a token is.
pub struct ServiceAccounts {
    reviews: Api<TokenReview>,
    accounts: Vec<(String, Role)>,
    known: Mutex<HashMap<String, (Instant, Identity)>>,
    places: Semaphore,
}

impl ServiceAccounts {
    /// Each account is `namespace/name`. A pod of one with [`Role::Node`] speaks for its own node alone.
    pub async fn new(accounts: Vec<(String, Role)>) -> Result<Self, Error> {
        let user = |(account, role): (String, Role)| match account.split_once('/') {
            Some((namespace, name)) => {
                Ok((format!("system:serviceaccount:{namespace}:{name}"), role))
            }
            None => Err(Error::Settings(format!(
                "give the ServiceAccount {account:?} as NAMESPACE/NAME"
            ))),
        };
        Ok(Self {
            accounts: accounts.into_iter().map(user).collect::<Result<_, _>>()?,
            reviews: Api::all(api_server::connect().await?),
            known: Mutex::default(),
            places: Semaphore::new(MAX_REVIEWS),
        })
    }

    async fn verdict(&self, token: &str) -> Verdict {
        if token.len() > MAX_TOKEN_BYTES || token.split('.').count() != 3 {
            return Ok(None);
        }
        let known = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = known().get(token).cloned();
        let within = |time| {
            earlier.clone().filter(|(since, _)| since.elapsed() < time).map(|(_, holder)| holder)
        };
        if let Some(holder) = within(TRUST_TIME) {
            return Ok(Some(holder));
        }
        let holder = match self.review(token).await {
            Ok(status) => self.holder(status),
            Err(cause) => {
                return within(OUTAGE_TIME)
                    .map(Some)
                    .ok_or(format!("cannot review a token: {cause}"));
            }
        };
        let mut known = known();
        if known.len() == known.capacity() {
            known.retain(|_, (since, _)| since.elapsed() < OUTAGE_TIME);
        }
        match holder.clone() {
            Some(holder) => known.insert(token.into(), (Instant::now(), holder)),
            None => known.remove(token),
        };
        Ok(holder)
    }

    async fn review(&self, token: &str) -> Result<TokenReviewStatus, String> {
        let _place = self.places.try_acquire().map_err(|_| "too many at once")?;
        let spec =
            TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: Some(token.into()) };
        let review = TokenReview { spec, ..TokenReview::default() };
        let review = api_server::call(self.reviews.create(&Default::default(), &review)).await;
        Ok(review.map_err(|error| error.to_string())?.status.unwrap_or_default())
    }

    fn holder(&self, status: TokenReviewStatus) -> Option<(String, Role)> {
        let is_for_us =
            status.authenticated? && status.audiences?.iter().any(|audience| audience == AUDIENCE);
        let user = status.user.filter(|_| is_for_us)?;
        match self.accounts.iter().find(|(name, _)| Some(name) == user.username.as_ref())? {
            (_, Role::Node) => Some((user.extra?.remove(NODE_CLAIM)?.pop()?, Role::Node)),
            (_, role) => Some(("kubernetes".into(), *role)),
        }
    }
}

impl Voucher for ServiceAccounts {
    fn identify<'a>(
        &'a self,
        token: &'a str,
    ) -> Pin<Box<dyn Future<Output = Verdict> + Send + 'a>> {
        Box::pin(self.verdict(token))
    }
}

/// Leaves the tokens out.
impl fmt::Debug for ServiceAccounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServiceAccounts").field(&self.accounts).finish()
    }
}
