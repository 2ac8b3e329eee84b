//! A table of facts about one thing: a heading and a value in each row.

use std::fmt;

use crate::layout;

/// The table lists this many items under one heading and counts the rest. JSON lists them all.
const MAX_LISTED: usize = 32;

#[derive(Default)]
pub struct Facts {
    rows: Vec<Vec<String>>,
}

impl Facts {
    pub fn add(&mut self, heading: &str, value: impl Into<String>) {
        self.rows.push(vec![heading.into(), value.into()]);
    }

    pub fn add_if_known(&mut self, heading: &str, value: Option<impl Into<String>>) {
        if let Some(value) = value {
            self.add(heading, value);
        }
    }

    /// Adds a row for each item, with the heading beside the first.
    pub fn add_list<T>(&mut self, heading: &str, items: &[T], describe: impl Fn(&T) -> String) {
        for (index, item) in items.iter().take(MAX_LISTED).enumerate() {
            self.add(if index == 0 { heading } else { "" }, describe(item));
        }
        if items.len() > MAX_LISTED {
            self.add("", format!("and {} more", items.len() - MAX_LISTED));
        }
    }
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&layout::pairs(&self.rows, layout::output_width()))
    }
}
