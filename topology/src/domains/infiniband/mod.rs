//! Racks and spines from the output of `ibnetdiscover`.
//!
//! `scan` reads the switches and their cables, `hosts` finds the hosts among the adapters, and
//! `layers` groups those into domains.

mod hosts;
mod layers;
mod scan;

use super::Definition;
use crate::error::Error;
use crate::warning::Warning;
pub(super) use scan::is_ibnetdiscover;

pub(super) fn read(text: &str, warnings: &mut Vec<Warning>) -> Result<Vec<Definition>, Error> {
    let switches = scan::switches(text)?;
    let hosts = hosts::find(&switches, warnings)?;
    Ok(layers::domains(&switches, &hosts))
}
