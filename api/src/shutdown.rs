//! The signal that tells connections and long polls that the service is stopping.

use tokio::sync::watch;

/// The server's end of the signal.
pub(crate) struct ShutdownTrigger(watch::Sender<bool>);

/// The listening end of the signal.
#[derive(Clone)]
pub(crate) struct Shutdown(watch::Receiver<bool>);

pub(crate) fn channel() -> (ShutdownTrigger, Shutdown) {
    let (sender, receiver) = watch::channel(false);
    (ShutdownTrigger(sender), Shutdown(receiver))
}

impl ShutdownTrigger {
    pub fn fire(&self) {
        self.0.send_replace(true);
    }
}

impl Shutdown {
    /// Completes once the service has been told to stop.
    pub async fn requested(&self) {
        // An error means that the server is gone, which is a shutdown too.
        let _ = self.0.clone().wait_for(|&is_requested| is_requested).await;
    }
}
