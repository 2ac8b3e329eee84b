//! The web page's files, which are part of the binary. They lie in `api/web`.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Only the page's own files run, and nothing but its pictures of nodes is ever parsed as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types picture";

macro_rules! files {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../web/", $name))),)*] };
}

const FILES: &[(&str, &str)] = files![
    "actions.js",
    "address.js",
    "allocation.js",
    "dom.js",
    "events.js",
    "forms.js",
    "gpus.css",
    "icon.svg",
    "index.html",
    "inspection.js",
    "main.js",
    "page.css",
    "parts.js",
    "service.js",
    "views/cluster.js",
    "views/dry-run.js",
    "views/jobs.js",
    "views/node.js",
    "views/playground.js",
    "views/queues.js",
    "views/sign-in.js",
];

pub(crate) fn router() -> Router {
    FILES.iter().fold(Router::new(), |router, &(name, text)| {
        let (path, content_type) = match name.rsplit('.').next() {
            Some("css") => (format!("/web/{name}"), "text/css; charset=utf-8"),
            Some("js") => (format!("/web/{name}"), "text/javascript; charset=utf-8"),
            Some("svg") => (format!("/web/{name}"), "image/svg+xml"),
            _ => ("/".into(), "text/html; charset=utf-8"),
        };
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // After an upgrade, no browser may mix old files with new.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(&path, get(move || std::future::ready((headers.clone(), text))))
    })
}
