//! Serves the web page. Its files are in `api/web`, and are compiled into the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The content security policy. Only the page's own scripts run, and only the pictures of nodes are
/// ever parsed as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types picture";

macro_rules! files {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../web/", $name))),)*] };
}

/// Each file's name and content.
const FILES: &[(&str, &str)] = files![
    "actions.js",
    "address.js",
    "allocation.js",
    "caller.js",
    "countdown.js",
    "dialog.js",
    "dom.js",
    "filters.js",
    "findings.js",
    "format.js",
    "forms.js",
    "gpu-states.js",
    "gpus.css",
    "icon.svg",
    "index.html",
    "job.js",
    "log-reader.js",
    "log.js",
    "main.js",
    "node-marks.js",
    "page.css",
    "parts.js",
    "phone.css",
    "picture.js",
    "plot.css",
    "plot.js",
    "queue-tree.js",
    "refresh.js",
    "service.js",
    "speeds.js",
    "status.js",
    "token.js",
    "views/allocations.js",
    "views/cluster.js",
    "views/dry-run.js",
    "views/health.js",
    "views/job.js",
    "views/jobs.js",
    "views/node.js",
    "views/playground.js",
    "views/queues.js",
    "views/sign-in.js",
    "views/usage.js",
];

pub(crate) fn router() -> Router {
    let mut router = Router::new();
    for &(name, content) in FILES {
        let path = if name == "index.html" { "/".to_owned() } else { format!("/web/{name}") };
        let headers = [
            (header::CONTENT_TYPE, content_type(name)),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // After an upgrade, no browser may mix old files with new.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(&path, get(move || std::future::ready((headers.clone(), content))));
    }
    router
}

fn content_type(file_name: &str) -> &'static str {
    match file_name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    }
}
