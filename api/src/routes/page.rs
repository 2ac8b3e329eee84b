//! The query of a list.

use axum::extract::Query;

use serde::Deserialize;

use crate::problem::Problem;

const DEFAULT_ITEMS: usize = 100;
const MAX_ITEMS: usize = 1000;

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct Fields {
    /// The `next` of the page before.
    cursor: Option<String>,
    /// The most items in the page; 100 if left out.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
}

pub(super) type PageQuery = super::Parameters<Fields>;

/// Where the page starts, and how many items it has at most.
pub(super) fn bounds<T>(
    query: PageQuery,
    read: impl Fn(&str) -> Option<T>,
) -> Result<(Option<T>, usize), Problem> {
    let Query(Fields { cursor, limit }) = query?;
    let read = |cursor: String| {
        read(&cursor)
            .ok_or_else(|| Problem::malformed("`cursor` must be the `next` of an earlier page"))
    };
    let limit = limit.unwrap_or(DEFAULT_ITEMS);
    if !(1..=MAX_ITEMS).contains(&limit) {
        return Err(Problem::malformed(format!("`limit` must be from 1 to {MAX_ITEMS}")));
    }
    Ok((cursor.filter(|cursor| !cursor.is_empty()).map(read).transpose()?, limit))
}
