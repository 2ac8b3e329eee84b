//! Authenticates nodes and the controller to the service, by their pod-bound ServiceAccount tokens.

use std::collections::HashMap;
use std::fmt;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::Api;
use kube::api::PostParams;
use tightknit_api::Role;
use tightknit_api::shared::{Authenticator, Identification};
use tokio::sync::Semaphore;

use crate::api_server;
use crate::error::Error;

/// The audience that a token must have. So a token for the API server is of no use at the service,
/// nor the other way round.
const AUDIENCE: &str = "tightknit";
/// The claim in which a pod-bound token names its pod's node.
const NODE_CLAIM: &str = "authentication.kubernetes.io/node-name";
/// The caller's name for every account that is not a node's.
const CONTROLLER_NAME: &str = "kubernetes";
const MAX_TOKEN_BYTES: usize = 8 << 10;
/// How long a review is cached. A deleted pod's token works for this long.
const CACHE_TTL: Duration = Duration::from_secs(60);
/// How long a review is used while the API server is down, so that nodes do not all fall silent.
const CACHE_TTL_IN_OUTAGE: Duration = Duration::from_secs(900);
const MAX_CONCURRENT_REVIEWS: usize = 32;

/// A caller's name and role.
type Identity = (String, Role);

#[derive(Debug)]
struct AllowedAccount {
    /// `system:serviceaccount:NAMESPACE:NAME`.
    username: String,
    role: Role,
}

struct CachedReview {
    reviewed_at: Instant,
    identity: Identity,
}

/// Asks Kubernetes whom a token belongs to.
pub struct ServiceAccounts {
    reviews: Api<TokenReview>,
    accounts: Vec<AllowedAccount>,
    /// By token.
    cache: Mutex<HashMap<String, CachedReview>>,
    review_permits: Semaphore,
}

impl ServiceAccounts {
    /// Each account is `namespace/name`. A pod with [`Role::Node`] speaks for its own node alone.
    pub async fn new(accounts: Vec<(String, Role)>) -> Result<Self, Error> {
        let mut allowed = Vec::new();
        for (account, role) in accounts {
            let Some((namespace, name)) = account.split_once('/') else {
                return Err(Error::Settings(format!(
                    "give the ServiceAccount {account:?} as NAMESPACE/NAME"
                )));
            };
            let username = format!("system:serviceaccount:{namespace}:{name}");
            allowed.push(AllowedAccount { username, role });
        }
        Ok(Self {
            accounts: allowed,
            reviews: Api::all(api_server::connect().await?),
            cache: Mutex::default(),
            review_permits: Semaphore::new(MAX_CONCURRENT_REVIEWS),
        })
    }

    /// `Ok(None)` if the token is not valid, and `Err` if that cannot be found out.
    async fn authenticate(&self, token: &str) -> Identification {
        let is_jwt = token.len() <= MAX_TOKEN_BYTES && token.split('.').count() == 3;
        if !is_jwt {
            return Ok(None);
        }
        if let Some(identity) = self.cached_identity(token, CACHE_TTL) {
            return Ok(Some(identity));
        }
        match self.review(token).await {
            Ok(status) => {
                let identity = self.identity_of(status);
                self.update_cache(token, identity.clone());
                Ok(identity)
            }
            Err(cause) => match self.cached_identity(token, CACHE_TTL_IN_OUTAGE) {
                Some(identity) => Ok(Some(identity)),
                None => Err(format!("cannot review a token: {cause}")),
            },
        }
    }

    async fn review(&self, token: &str) -> Result<TokenReviewStatus, String> {
        let _permit = self.review_permits.try_acquire().map_err(|_| "too many at once")?;
        let spec =
            TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: Some(token.into()) };
        let request = TokenReview { spec, ..TokenReview::default() };
        match api_server::call(self.reviews.create(&PostParams::default(), &request)).await {
            Ok(reply) => Ok(reply.status.unwrap_or_default()),
            Err(error) => Err(error.to_string()),
        }
    }

    /// `None` unless the token is valid, is meant for the service, and is an allowed account's.
    fn identity_of(&self, status: TokenReviewStatus) -> Option<Identity> {
        let is_for_us = status.audiences?.iter().any(|audience| audience == AUDIENCE);
        if status.authenticated != Some(true) || !is_for_us {
            return None;
        }
        let user = status.user?;
        let username = user.username?;
        let account = self.accounts.iter().find(|account| account.username == username)?;
        let name = match account.role {
            Role::Node => user.extra?.remove(NODE_CLAIM)?.pop()?,
            _ => CONTROLLER_NAME.into(),
        };
        Some((name, account.role))
    }

    fn cache(&self) -> MutexGuard<'_, HashMap<String, CachedReview>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn cached_identity(&self, token: &str, max_age: Duration) -> Option<Identity> {
        let cache = self.cache();
        let review = cache.get(token)?;
        if review.reviewed_at.elapsed() >= max_age {
            return None;
        }
        Some(review.identity.clone())
    }

    fn update_cache(&self, token: &str, identity: Option<Identity>) {
        let mut cache = self.cache();
        // Old reviews are swept only when the map would otherwise grow.
        if cache.len() == cache.capacity() {
            cache.retain(|_, review| review.reviewed_at.elapsed() < CACHE_TTL_IN_OUTAGE);
        }
        if let Some(identity) = identity {
            cache.insert(token.into(), CachedReview { reviewed_at: Instant::now(), identity });
        } else {
            cache.remove(token);
        }
    }
}

impl Authenticator for ServiceAccounts {
    fn identify<'a>(
        &'a self,
        token: &'a str,
    ) -> Pin<Box<dyn Future<Output = Identification> + Send + 'a>> {
        Box::pin(self.authenticate(token))
    }
}

/// Leaves the cached tokens out.
impl fmt::Debug for ServiceAccounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServiceAccounts").field(&self.accounts).finish()
    }
}
