use std::time::Duration;

use tightknit_agent::health::{Watcher, XidClass, XidClasses};

use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
#[command(next_help_heading = "Health")]
pub struct Watch {
    /// Xids that say nothing about a GPU's health
    #[arg(long, value_name = "XIDS", value_delimiter = ',')]
    ignore: Vec<u64>,
    /// Xids that take a GPU out until it answers a probe
    #[arg(long, value_name = "XIDS", value_delimiter = ',')]
    transient: Vec<u64>,
    /// Xids that take a GPU out for good
    #[arg(long, value_name = "XIDS", value_delimiter = ',')]
    hardware: Vec<u64>,
    /// How often to probe each GPU
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    probe_seconds: u64,
}

impl Watch {
    pub fn probe_interval(&self) -> Duration {
        Duration::from_secs(self.probe_seconds)
    }

    pub fn classes(&self) -> Result<XidClasses, Failure> {
        let mut classes = XidClasses::default();
        let overrides = [
            (&self.ignore, XidClass::Ignore),
            (&self.transient, XidClass::Transient),
            (&self.hardware, XidClass::Hardware),
        ];
        let overrides =
            overrides.iter().flat_map(|&(xids, class)| xids.iter().map(move |&xid| (xid, class)));
        overrides.clone().for_each(|(xid, class)| classes.set(xid, class));
        if let Some((xid, _)) = overrides.clone().find(|&(xid, class)| classes.of(xid) != class) {
            return Err(Failure::bad_input(format!("Xid {xid} is given two classes; keep one")));
        }
        Ok(classes)
    }
}

pub fn run(watch: Watch) -> Result<(), Failure> {
    let watcher =
        Watcher::start(watch.classes()?, watch.probe_interval()).map_err(Failure::failed)?;
    while watcher.poll().map_err(Failure::failed)?.iter().try_for_each(output::stream).is_ok() {}
    Ok(())
}
