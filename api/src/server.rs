use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tightknit_client::{Access, Client};
use tightknit_scheduler::cluster::Queues;
use tightknit_topology::Domains;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;

use crate::Config;
use crate::auth::OriginGuard;
use crate::http::{self, Credentials};
use crate::ledger::Settings;
use crate::metrics::Metrics;
use crate::routes::{self, App, Shared};
use crate::store::{self, Lead};
use crate::writer::{NOT_APPLIED, Writer, WriterThread};

const BACKLOG: u32 = 4096;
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
        "{0} is not a loopback address and the service has no authentication; add --tokens FILE, \
         or --allow-unauthenticated if all who can reach it may book and release GPUs"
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

/// A service that has recovered its state, or follows a leader, and holds its port.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    config: Arc<Config>,
    app: App,
    thread: WriterThread,
    stop: watch::Sender<bool>,
}

impl Server {
    /// Claims the port, recovers the state, and only then starts to listen.
    pub async fn start(config: Config) -> Result<Self, Error> {
        let (config, listen) = (Arc::new(config.clone()), config.listen);
        let is_loopback = listen.ip().to_canonical().is_loopback();
        let checks_certificates =
            config.tls.as_ref().is_some_and(|tls| tls.client_ca_file.is_some());
        if !is_loopback
            && config.tokens_file.is_none()
            && !checks_certificates
            && !config.allow_unauthenticated
        {
            return Err(Error::Exposed(listen));
        } else if !is_loopback && config.tokens_file.is_some() && config.tls.is_none() {
            tracing::warn!("without --tls-cert, tokens and secrets cross the network in the clear");
        }

        let credentials = Credentials::load(&config)?;
        let cannot_listen = |cause| Error::Listen { address: listen, cause };
        // Binding first means that a port in use leaves the data folder untouched.
        let socket = bind(listen).map_err(cannot_listen)?;
        let address = socket.local_addr().map_err(cannot_listen)?;
        let checked = |url: &Option<String>| match url {
            Some(url) => Client::with_access(url, Access::default())
                .map(|client| client.url())
                .map_err(Error::AdvertiseUrl),
            None => Ok(own_url(address, config.tls.is_some())),
        };
        let (url, peer_url) = (checked(&config.advertise_url)?, checked(&config.peer_url)?);
        let own_urls = url.split(',').chain([&*peer_url]);
        let origin_guard =
            config.tokens_file.is_none().then(|| OriginGuard::new(is_loopback, own_urls));

        let metrics = Arc::new(Metrics::new());
        let (own_config, own_metrics) = (Arc::clone(&config), Arc::clone(&metrics));
        let recover = move || {
            let store = store::open(&own_config.storage, &peer_url)?;
            Ok((store.lead(), Writer::start(store, &own_config, own_metrics)?))
        };
        let damaged =
            |_| Error::Store("the store is damaged beyond reading; restore a backup".into());
        let recovered: Result<_, store::StoreError> =
            tokio::task::spawn_blocking(recover).await.map_err(damaged)?;
        let (lead, (writer, thread)) =
            recovered.map_err(|error| Error::Store(error.to_string()))?;

        let (stop, stopping) = watch::channel(false);
        let credentials = Arc::new(credentials).into();
        let app =
            App::new(Shared { writer, url, lead, credentials, origin_guard, metrics, stopping });
        let listener = socket.listen(BACKLOG).map_err(cannot_listen)?;
        Ok(Self { listener, address, config, app, thread, stop })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A way to replace its settings from within this process, while it serves.
    pub fn reloader(&self) -> Reloader {
        Reloader(self.app.clone(), Arc::clone(&self.config))
    }

    pub(crate) fn writer(&self) -> Writer {
        self.app.writer.clone()
    }

    /// Serves until `stop` completes, then finishes open requests and closes the store.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let Self { listener, address, config, app, mut thread, stop: stopping } = self;
        let limit = http::connection_limit(config.max_connections);
        tracing::info!(
            max_connections = limit,
            needs_tokens = config.tokens_file.is_some(),
            "listening on {}",
            own_url(address, config.tls.is_some())
        );
        let serving = tokio::spawn(http::serve(listener, routes::router(app.clone()), app, limit));
        let outcome = tokio::select! {
            () = stop => Ok(()),
            cause = thread.ended() => Err(cause.map_or(Error::WriterFailed, |cause| Error::Store(cause.to_string()))),
        };
        stopping.send_replace(true);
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
pub struct Reloader(App, Arc<Config>);

impl Reloader {
    /// Reads the files of tokens and certificates again. If any is refused, all stay as they were.
    pub fn load_credentials(&self) -> Result<(), Error> {
        self.0.set_credentials(Credentials::load(&self.1)?);
        Ok(())
    }

    /// Stores and uses what is given. If either is refused, both stay as they were. A replica that
    /// does not lead refuses.
    pub async fn load(
        &self,
        queues: Option<Queues>,
        domains: Option<Domains>,
    ) -> Result<(), Error> {
        if !matches!(*self.0.lead.borrow(), Lead::Own(_)) {
            return if queues.is_none() && domains.is_none() {
                Ok(())
            } else {
                Err(Error::Settings(NOT_APPLIED.into()))
            };
        }
        let load = |ledger: &mut crate::ledger::Ledger| {
            Ok(ledger.configure(Settings { queues, domains })?)
        };
        self.0.writer.call(load).await.map_err(|problem| Error::Settings(problem.detail))
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn own_url(address: SocketAddr, has_tls: bool) -> String {
    let scheme = if has_tls { "https" } else { "http" };
    match nix::unistd::gethostname() {
        Ok(host) if address.ip().is_unspecified() => {
            format!("{scheme}://{}:{}", host.display(), address.port())
        }
        _ => format!("{scheme}://{address}"),
    }
}
