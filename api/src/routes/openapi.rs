//! The OpenAPI document: what each route declares, with what holds for all of them.

use std::sync::OnceLock;

use axum::http::header;
use axum::response::IntoResponse;
use serde_json::{Value, json};
use utoipa::PartialSchema;
use utoipa::openapi::OpenApi;

static DOCUMENT: OnceLock<String> = OnceLock::new();

/// This document
#[utoipa::path(get, path = "/openapi.json", security(()), responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
pub(super) async fn show() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], DOCUMENT.get().map_or("{}", String::as_str))
}

pub(super) fn publish(declared: OpenApi) {
    DOCUMENT.get_or_init(|| complete(json!(declared)).to_string());
}

fn complete(mut document: Value) -> Value {
    let description = "A topology-aware GPU scheduler. A service that has no tokens needs none.";
    document["info"] = json!({"title": "Tightknit", "version": env!("CARGO_PKG_VERSION"), "description": description});
    document["components"]["schemas"]["Problem"] = json!(tightknit_client::Problem::schema());
    document["components"]["securitySchemes"] =
        json!({"token": {"type": "http", "scheme": "bearer"}});
    document["security"] = json!([{"token": []}]);
    let problem =
        json!({"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}});
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            let words = path
                .split(|c: char| !c.is_alphanumeric())
                .filter(|word| !["", "v1"].contains(word));
            operation["operationId"] =
                Vec::from_iter([method.as_str()].into_iter().chain(words)).join("_").into();
            operation["responses"]["4XX"] =
                json!({"description": "Refused; `code` and `detail` say why", "content": problem});
            operation["responses"]["503"] = json!({"description": "It may or may not have taken effect; repeat it", "content": problem});
        }
    }
    unmark_unsigned(&mut document);
    document
}

/// The generator calls unsigned numbers `int32` and `int64`, which would halve their range.
fn unmark_unsigned(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(unmark_unsigned),
        Value::Object(fields) => {
            if fields.get("minimum").is_some_and(|minimum| minimum == 0) {
                fields.remove("format");
            }
            fields.values_mut().for_each(unmark_unsigned);
        }
        _ => {}
    }
}
