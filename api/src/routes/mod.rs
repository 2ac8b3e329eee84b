//! The REST routes. A handler checks its caller's rights, converts the request, runs a closure on
//! the writer thread, and converts the result.
//!
//! The doc comment and the `utoipa::path` attribute of a handler become part of `/openapi.json`.

mod agents;
mod allocation_list;
mod allocations;
mod app;
mod audit;
mod body;
mod caller;
mod cliques;
mod events;
mod extract;
mod findings;
mod gangs;
mod gpu_states;
mod inspection;
mod job_list;
mod jobs;
mod launches;
mod logs;
mod long_poll;
mod measurements;
mod nodes;
mod openapi;
mod openapi_names;
mod operations;
mod overview;
mod page;
mod queue_order;
mod settings;
mod terminals;
mod throttle;
mod usage;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::http::{self, HttpState};
use crate::problem::Problem;
pub(crate) use app::App;

pub(crate) fn router(app: Arc<App>, http_state: Arc<HttpState>) -> Router {
    let (router, document) = OpenApiRouter::new()
        .routes(routes!(operations::health))
        .routes(routes!(operations::readiness))
        .routes(routes!(operations::metrics))
        .routes(routes!(operations::backup))
        .routes(routes!(operations::version))
        .routes(routes!(openapi::show))
        .routes(routes!(caller::show))
        .routes(routes!(overview::show))
        .routes(routes!(inspection::try_placement))
        .routes(routes!(inspection::show))
        .routes(routes!(findings::list))
        .routes(routes!(nodes::list))
        .routes(routes!(nodes::show, nodes::register, nodes::change, nodes::remove))
        .routes(routes!(nodes::show_topology))
        .routes(routes!(agents::report))
        .routes(routes!(agents::work))
        .routes(routes!(agents::offer_output))
        .routes(routes!(settings::show_queues, settings::set_queues))
        .routes(routes!(settings::show_queue_usage))
        .routes(routes!(settings::show_domains, settings::set_domains, settings::remove_domains))
        .routes(routes!(allocations::create, allocation_list::list))
        .routes(routes!(allocations::show, allocations::release))
        .routes(routes!(allocations::explain))
        .routes(routes!(allocations::renew))
        .routes(routes!(jobs::submit, job_list::list))
        .routes(routes!(jobs::show, jobs::change, jobs::cancel))
        .routes(routes!(logs::show))
        .routes(routes!(logs::stream))
        .routes(routes!(logs::send))
        .routes(routes!(terminals::type_keys))
        .routes(routes!(terminals::take_keys))
        .routes(routes!(gangs::create))
        .routes(routes!(gangs::set_rooms))
        .routes(routes!(launches::start, launches::stop))
        .routes(routes!(launches::read_output))
        .routes(routes!(measurements::start))
        .routes(routes!(measurements::show, measurements::cancel))
        .routes(routes!(measurements::report))
        .routes(routes!(cliques::join))
        .routes(routes!(events::list))
        .routes(routes!(audit::list))
        .routes(routes!(usage::list))
        .split_for_parts();
    openapi::publish(document);
    router
        .fallback(no_such_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(axum::middleware::from_fn_with_state(http_state, http::middleware))
        .with_state(app)
        // The page's files skip the middleware. They hold nothing of the cluster, so a link from
        // any site may open them.
        .merge(crate::web::router().method_not_allowed_fallback(wrong_method))
}

async fn no_such_route() -> Problem {
    Problem::not_found("no such route; /openapi.json lists them")
}

async fn wrong_method(method: Method) -> Problem {
    let detail = format!("this route does not take {method}; the Allow header lists what it takes");
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", detail)
}
