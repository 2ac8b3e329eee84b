use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tightknit_client::Client;
use tightknit_scheduler::cluster::{Command, Queues};
use tightknit_topology::Domains;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;

use crate::Config;
use crate::ledger::Ledger;
use crate::routes::{self, App};
use crate::store::Redb;
use crate::writer::{Writer, WriterThread};

const BACKLOG: u32 = 1024;
/// How long open requests get to finish once the service is told to stop.
const DRAIN_TIME: Duration = Duration::from_secs(3);

/// Why the service could not start, or stopped by itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum Error {
    #[error(
        "cannot listen on {address}: {cause}; stop what uses it or choose another with --listen"
    )]
    #[non_exhaustive]
    Listen { address: SocketAddr, cause: io::Error },
    #[error(
        "{0} is not a loopback address and the service has no authentication; \
         if all who can reach it may book and release GPUs, add --allow-unauthenticated"
    )]
    Exposed(SocketAddr),
    #[error("cannot advertise this address: {0}")]
    AdvertiseUrl(tightknit_client::Error),
    #[error("{0}")]
    Store(String),
    #[error("{0}")]
    Settings(String),
    #[error(
        "the service stopped because its writer failed; what it acknowledged is stored, so start it again"
    )]
    WriterFailed,
}

/// A service that has recovered its state and holds its port.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    app: App,
    thread: WriterThread,
}

impl Server {
    /// Claims the port, recovers the state, and only then starts to listen.
    pub async fn start(config: Config) -> Result<Self, Error> {
        let Config {
            listen,
            data_dir,
            weights,
            queues,
            domains,
            advertise_url,
            allow_unauthenticated,
        } = config;
        if !listen.ip().to_canonical().is_loopback() && !allow_unauthenticated {
            return Err(Error::Exposed(listen));
        }
        advertise_url.as_deref().map(Client::new).transpose().map_err(Error::AdvertiseUrl)?;
        let cannot_listen = |cause| Error::Listen { address: listen, cause };
        // Binding first means that a port in use leaves the data folder untouched.
        let socket = bind(listen).map_err(cannot_listen)?;
        let address = socket.local_addr().map_err(cannot_listen)?;

        let recover = move || Writer::start(Box::new(Redb::open(data_dir.as_deref())?), weights);
        let recovered = tokio::task::spawn_blocking(recover).await.map_err(|_| {
            Error::Store(
                "the store is damaged beyond reading; restore the data folder from a backup".into(),
            )
        })?;
        let (writer, thread) = recovered.map_err(|error| Error::Store(error.to_string()))?;

        Reloader(writer.clone()).load(queues, domains).await?;

        let listener = socket.listen(BACKLOG).map_err(cannot_listen)?;
        let url = advertise_url
            .map_or_else(|| own_url(address), |url| url.trim().trim_end_matches('/').into());
        Ok(Self { listener, address, app: App { writer, url: url.into() }, thread })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A way to replace the queues and domains from within this process, while it serves.
    pub fn reloader(&self) -> Reloader {
        Reloader(self.app.writer.clone())
    }

    /// Serves until `stop` completes, then finishes open requests and closes the store.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let Self { listener, address, app, mut thread } = self;
        tracing::info!("listening on http://{address}");
        let (drain, draining) = oneshot::channel::<()>();
        let serve = axum::serve(listener, routes::router(app))
            .with_graceful_shutdown(async { drop(draining.await) });
        let serving = tokio::spawn(serve.into_future());
        let outcome = tokio::select! {
            () = stop => Ok(()),
            () = thread.ended() => Err(Error::WriterFailed),
        };
        drop(drain);
        if tokio::time::timeout(DRAIN_TIME, serving).await.is_err() {
            tracing::warn!("stopping with requests still open");
        }
        if outcome.is_ok() {
            thread.stop().await;
        }
        tracing::info!("stopped");
        outcome
    }
}

/// Replaces the settings of a [`Server`].
#[derive(Clone)]
pub struct Reloader(Writer);

impl Reloader {
    /// Stores and uses what is given. If either is refused, both stay as they were.
    pub async fn load(
        &self,
        queues: Option<Queues>,
        domains: Option<Domains>,
    ) -> Result<(), Error> {
        let queues = queues.map(|queues| Command::SetQueues(Arc::new(queues)));
        let commands = Vec::from_iter(
            queues
                .into_iter()
                .chain(domains.map(|domains| Command::SetDomains(Some(Arc::new(domains))))),
        );
        let load = |ledger: &mut Ledger| {
            commands.iter().try_for_each(|command| {
                ledger.cluster.decide(command.clone(), ledger.now).map(drop)
            })?;
            Ok(commands.into_iter().try_for_each(|command| ledger.execute(command))?)
        };
        self.0.call(load).await.map_err(|problem| Error::Settings(problem.detail))
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn own_url(address: SocketAddr) -> String {
    match nix::unistd::gethostname() {
        Ok(host) if address.ip().is_unspecified() => {
            format!("http://{}:{}", host.display(), address.port())
        }
        _ => format!("http://{address}"),
    }
}
