//! Where a page of a list starts and ends, and how a list is searched.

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
            /// The `next` of the previous page.
            cursor: Option<String>,
            /// The most items in the page; 100 if left out.
            #[param(minimum = 1, maximum = 1000)]
            limit: Option<usize>,
        }
    };
}
pub(super) use list_query;

/// Whether a name matches a search.
pub(super) fn contains_ignoring_case(name: &str, part: &str) -> bool {
    name.to_lowercase().contains(&part.to_lowercase())
}

pub(super) struct PageBounds<T> {
    /// The key of the page's first item; `None` for the first page.
    pub first: Option<T>,
    /// The most items in the page.
    pub limit: usize,
}

impl<T> PageBounds<T> {
    /// Checks the `cursor` and `limit` of a query. An empty cursor asks for the first page.
    pub fn new(
        cursor: Option<&str>,
        limit: Option<usize>,
        parse_cursor: impl Fn(&str) -> Option<T>,
    ) -> Result<Self, Problem> {
        let limit = limit.unwrap_or(DEFAULT_ITEMS);
        if !(1..=MAX_ITEMS).contains(&limit) {
            return Err(Problem::malformed(format!("`limit` must be from 1 to {MAX_ITEMS}")));
        }
        let cursor = cursor.unwrap_or_default();
        if cursor.is_empty() {
            return Ok(Self { first: None, limit });
        }
        let Some(first) = parse_cursor(cursor) else {
            return Err(Problem::malformed("`cursor` must be the `next` of an earlier page"));
        };
        Ok(Self { first: Some(first), limit })
    }
}
