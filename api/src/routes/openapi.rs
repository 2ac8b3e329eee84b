//! The OpenAPI document: what each route declares, plus what holds for all routes.

use std::sync::OnceLock;

use axum::http::header;
use axum::response::IntoResponse;
use serde_json::{Value, json};
use tightknit_client::shared::EventKind;
use utoipa::PartialSchema;
use utoipa::openapi::OpenApi;

use super::openapi_names::{operation_id, tag};
use crate::problem;

static DOCUMENT: OnceLock<String> = OnceLock::new();

/// This document
#[utoipa::path(
    get,
    path = "/openapi.json",
    security(()),
    responses((status = 200, description = "OpenAPI 3.1", body = Object)),
)]
pub(super) async fn show() -> impl IntoResponse {
    let document = DOCUMENT.get().map_or("{}", String::as_str);
    ([(header::CONTENT_TYPE, "application/json")], document)
}

/// Completes the document that the routes declare, and keeps it for [`show`].
pub(super) fn publish(declared: OpenApi) {
    DOCUMENT.get_or_init(|| complete(json!(declared)).to_string());
}

fn complete(mut document: Value) -> Value {
    document["info"] = json!({
        "title": "Tightknit",
        "version": env!("CARGO_PKG_VERSION"),
        "description": "A topology-aware GPU scheduler. Calls need a token only if the service \
                        has a token file.",
    });
    let schemas = &mut document["components"]["schemas"];
    schemas["Problem"] = json!(tightknit_client::Problem::schema());
    schemas["ProblemCode"] = json!({"type": "string", "enum": problem::CODES});
    schemas["EventKind"] = json!(EventKind::schema());
    // Only queries use these, and the generator collects the schemas of bodies alone.
    schemas["UsageGrouping"] = json!(tightknit_client::UsageGrouping::schema());
    schemas["UsageStep"] = json!(tightknit_client::UsageStep::schema());
    list_known_values(schemas, "Problem", "code", "ProblemCode");
    list_known_values(schemas, "Event", "kind", "EventKind");
    document["components"]["securitySchemes"] =
        json!({"token": {"type": "http", "scheme": "bearer"}});
    document["security"] = json!([{"token": []}]);

    if let Some(paths) = document["paths"].as_object_mut() {
        for (path, operations) in paths {
            let Some(operations) = operations.as_object_mut() else { continue };
            for (method, operation) in operations {
                operation["operationId"] = operation_id(method, path).into();
                operation["tags"] = json!([tag(path)]);
                offer_text_as_bytes(operation);
                add_error_responses(operation);
            }
        }
    }
    remove_signed_formats(&mut document);
    document
}

/// Offers a body of text as bytes too, since some generators drop a route that takes only text. The
/// service does not look at a body's type.
fn offer_text_as_bytes(operation: &mut Value) {
    if let Some(content) = operation.pointer_mut("/requestBody/content")
        && content.get("text/plain").is_some()
    {
        content["application/octet-stream"] =
            json!({"schema": {"type": "string", "format": "binary"}});
    }
}

/// Makes a field of text an open enum: one of the `known` values, or any other, since a newer
/// service may have more than a generated client.
fn list_known_values(schemas: &mut Value, owner: &str, field: &str, known: &str) {
    let field = &mut schemas[owner]["properties"][field];
    if let Some(keywords) = field.as_object_mut() {
        keywords.remove("type");
    }
    field["anyOf"] = json!([{"$ref": format!("#/components/schemas/{known}")}, {"type": "string"}]);
}

fn add_error_responses(operation: &mut Value) {
    let problem =
        json!({"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}});
    operation["responses"]["4XX"] = json!({
        "description": "Refused; `code` and `detail` say why",
        "content": problem,
    });
    operation["responses"]["503"] = json!({
        "description": "The request may or may not have taken effect; repeat it",
        "content": problem,
    });
}

/// Removes the `format` of unsigned numbers. The generator gives them `int32` or `int64`, which are
/// signed and would halve their range.
fn remove_signed_formats(value: &mut Value) {
    match value {
        Value::Array(items) => {
            for item in items {
                remove_signed_formats(item);
            }
        }
        Value::Object(fields) => {
            if fields.get("minimum").is_some_and(|minimum| minimum == 0) {
                fields.remove("format");
            }
            for field in fields.values_mut() {
                remove_signed_formats(field);
            }
        }
        _ => {}
    }
}
