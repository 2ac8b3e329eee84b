//! The REST routes. Each checks its caller, translates the request, calls the writer, and translates back.

mod agents;
mod allocations;
mod audit;
mod body;
mod caller;
mod cliques;
mod events;
mod gangs;
mod inspection;
mod launches;
mod nodes;
mod openapi;
mod operations;
mod overview;
mod page;
mod settings;
mod wait;

use std::ops::Deref;
use std::sync::{Arc, PoisonError, RwLock};

use axum::Router;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query};
use axum::http::{Method, StatusCode};
use tokio::sync::watch;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::auth::OriginGuard;
use crate::http::{self, Credentials};
use crate::metrics::Metrics;
use crate::problem::Problem;
use crate::store::Lead;
use crate::writer::Writer;

/// The name or id in a path. Its rejection is kept so that it can be answered as a problem.
type Name = Result<Path<String>, PathRejection>;
type Parameters<T> = Result<Query<T>, QueryRejection>;

#[derive(Clone)]
pub(crate) struct App(Arc<Shared>);

pub(crate) struct Shared {
    pub writer: Writer,
    /// Where ranks reach this service.
    pub url: String,
    pub lead: watch::Receiver<Lead>,
    pub credentials: RwLock<Arc<Credentials>>,
    pub origin_guard: Option<OriginGuard>,
    pub metrics: Arc<Metrics>,
    pub stopping: watch::Receiver<bool>,
}

impl Deref for App {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl App {
    pub fn new(shared: Shared) -> Self {
        Self(Arc::new(shared))
    }

    pub fn credentials(&self) -> Arc<Credentials> {
        Arc::clone(&self.credentials.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn set_credentials(&self, credentials: Credentials) {
        *self.credentials.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(credentials);
    }

    /// Completes once the service is told to stop.
    pub async fn stopping(&self) {
        let _ = self.stopping.clone().wait_for(|&is_stopping| is_stopping).await;
    }
}

pub(crate) fn router(app: App) -> Router {
    let (router, document) = OpenApiRouter::new()
        .routes(routes!(operations::health))
        .routes(routes!(operations::readiness))
        .routes(routes!(operations::metrics))
        .routes(routes!(operations::backup))
        .routes(routes!(openapi::show))
        .routes(routes!(caller::show))
        .routes(routes!(overview::show))
        .routes(routes!(inspection::try_placement))
        .routes(routes!(inspection::show))
        .routes(routes!(nodes::list))
        .routes(routes!(nodes::show, nodes::register, nodes::change, nodes::remove))
        .routes(routes!(nodes::show_topology))
        .routes(routes!(agents::report))
        .routes(routes!(agents::work))
        .routes(routes!(agents::offer_output))
        .routes(routes!(settings::show_queues, settings::set_queues))
        .routes(routes!(settings::show_domains, settings::set_domains, settings::remove_domains))
        .routes(routes!(allocations::create, allocations::list))
        .routes(routes!(allocations::show, allocations::release))
        .routes(routes!(allocations::explain))
        .routes(routes!(allocations::renew))
        .routes(routes!(gangs::create))
        .routes(routes!(gangs::set_rooms))
        .routes(routes!(launches::start, launches::stop))
        .routes(routes!(launches::read_output))
        .routes(routes!(cliques::join))
        .routes(routes!(events::list))
        .routes(routes!(audit::list))
        .split_for_parts();
    openapi::publish(document);
    router
        .fallback(no_such_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(axum::middleware::from_fn_with_state(app.clone(), http::front))
        .with_state(app)
        // The page's files hold nothing of the cluster, so a link from any site may open them.
        .merge(crate::web::router().method_not_allowed_fallback(wrong_method))
}

async fn no_such_route() -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "not_found", "no such route; /openapi.json lists them")
}

async fn wrong_method(method: Method) -> Problem {
    let detail = format!("this route does not take {method}; the Allow header lists what it takes");
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", detail)
}
