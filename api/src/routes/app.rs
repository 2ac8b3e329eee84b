//! What all handlers share.

use std::sync::Arc;

use tokio::sync::watch;

use crate::measure::Measurer;
use crate::metrics::Metrics;
use crate::relay::Relay;
use crate::shutdown::Shutdown;
use crate::store::Lead;
use crate::writer::Writer;

pub(crate) struct App {
    pub writer: Writer,
    /// The URL at which ranks reach this service.
    pub url: Arc<str>,
    pub lead: watch::Receiver<Lead>,
    pub metrics: Arc<Metrics>,
    pub shutdown: Shutdown,
    pub relay: Relay,
    pub measurer: Measurer,
}
