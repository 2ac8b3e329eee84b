//! The flags that say how GPUs' health is judged.

use std::time::Duration;

use tightknit_agent::health::{XidClass, XidClasses};

use crate::failure::Failure;

#[derive(clap::Args)]
#[command(next_help_heading = "Health")]
pub struct HealthArgs {
    /// Xids that say nothing about a GPU's health
    #[arg(long, value_name = "XIDS", value_delimiter = ',')]
    ignore: Vec<u64>,
    /// Xids that mark a GPU faulty until it answers a probe
    #[arg(long, value_name = "XIDS", value_delimiter = ',')]
    transient: Vec<u64>,
    /// Xids that mark a GPU faulty permanently
    #[arg(long, value_name = "XIDS", value_delimiter = ',')]
    hardware: Vec<u64>,
    /// How often to probe each GPU
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400))]
    probe_seconds: u64,
}

impl HealthArgs {
    pub fn probe_interval(&self) -> Duration {
        Duration::from_secs(self.probe_seconds)
    }

    /// The default classes with the flags' overrides. An Xid under two flags is refused.
    pub fn xid_classes(&self) -> Result<XidClasses, Failure> {
        let overrides = [
            (&self.ignore, XidClass::Ignore),
            (&self.transient, XidClass::Transient),
            (&self.hardware, XidClass::Hardware),
        ];
        let mut classes = XidClasses::default();
        for (xids, class) in overrides {
            for &xid in xids {
                classes.set(xid, class);
            }
        }
        for (xids, class) in overrides {
            if let Some(xid) = xids.iter().find(|&&xid| classes.of(xid) != class) {
                let problem = format!("Xid {xid} is given two classes; keep one");
                return Err(Failure::bad_input(problem));
            }
        }
        Ok(classes)
    }
}
