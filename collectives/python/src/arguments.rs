//! Converts arguments from Python, and raises `ValueError` for a bad one.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The one of `choices` that is written as `name`. `noun` is what the error calls it.
pub fn parse_choice<T: ToString + Copy>(noun: &str, choices: &[T], name: &str) -> PyResult<T> {
    if let Some(choice) = choices.iter().find(|choice| choice.to_string() == name) {
        return Ok(*choice);
    }
    let names: Vec<String> = choices.iter().map(T::to_string).collect();
    let names = names.join(", ");
    Err(PyValueError::new_err(format!("the {noun} is {name:?}; it must be one of {names}")))
}

pub fn parse_timeout(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        PyValueError::new_err(format!(
            "the timeout is {seconds}; give a finite number of seconds, not negative"
        ))
    })
}
