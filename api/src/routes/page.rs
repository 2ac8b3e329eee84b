//! Where a page of a list starts and ends.

use crate::problem::Problem;

const DEFAULT_ITEMS: usize = 100;
const MAX_ITEMS: usize = 1000;

/// Declares the query of a list: its own fields, then `cursor` and `limit`. With `flatten`, serde
/// would neither read numbers from a query nor refuse unknown fields.
macro_rules! list_query {
    ($name:ident { $($field:tt)* }) => {
        #[derive(serde::Deserialize, utoipa::IntoParams)]
        #[into_params(parameter_in = Query)]
        #[serde(deny_unknown_fields)]
        pub(super) struct $name {
            $($field)*
            /// The `next` of the page before.
            cursor: Option<String>,
            /// The most items in the page; 100 if left out.
            #[param(minimum = 1, maximum = 1000)]
            limit: Option<usize>,
        }
    };
}
pub(super) use list_query;

/// Where the page starts, and how many items it has at most.
pub(super) fn bounds<T>(
    cursor: Option<String>,
    limit: Option<usize>,
    read: impl Fn(&str) -> Option<T>,
) -> Result<(Option<T>, usize), Problem> {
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
