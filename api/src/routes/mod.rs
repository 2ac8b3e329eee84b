//! The REST routes. Each translates a request, calls the writer, and translates back.

mod allocations;
mod body;
mod cliques;
mod nodes;
mod page;
mod settings;

use std::sync::Arc;

use axum::Router;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{Method, StatusCode};
use axum::routing::{get, post};

use crate::problem::Problem;
use crate::writer::Writer;

/// The name or id in a path. Its rejection is kept so that it can be answered as a problem.
type Name = Result<Path<String>, PathRejection>;

#[derive(Clone)]
pub(crate) struct App {
    pub writer: Writer,
    /// Where ranks reach this service.
    pub url: Arc<str>,
}

pub(crate) fn router(app: App) -> Router {
    Router::new()
        .route("/healthz", get(health))
        .route("/v1/nodes", get(nodes::list))
        .route(
            "/v1/nodes/{name}",
            get(nodes::show).put(nodes::register).patch(nodes::change).delete(nodes::remove),
        )
        .route("/v1/queues", get(settings::show_queues).put(settings::set_queues))
        .route(
            "/v1/domains",
            get(settings::show_domains).put(settings::set_domains).delete(settings::remove_domains),
        )
        .route("/v1/allocations", post(allocations::create).get(allocations::list))
        .route("/v1/allocations/{id}", get(allocations::show).delete(allocations::release))
        .route("/v1/allocations/{id}/explain", get(allocations::explain))
        .route("/v1/allocations/{id}/renew", post(allocations::renew))
        .route("/v1/cliques/{name}/join", post(cliques::join))
        .fallback(no_such_route)
        .method_not_allowed_fallback(wrong_method)
        .with_state(app)
}

async fn health() -> &'static str {
    "ok\n"
}

async fn no_such_route() -> Problem {
    Problem::new(
        StatusCode::NOT_FOUND,
        "not_found",
        "no such route; try /v1/allocations, /v1/nodes or /v1/queues",
    )
}

async fn wrong_method(method: Method) -> Problem {
    let detail = format!("this route does not take {method}; the Allow header lists what it takes");
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", detail)
}
