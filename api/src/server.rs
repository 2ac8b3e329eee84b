//! Starts the service's parts, runs them, and stops them.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use tightknit_client::{Access, Client};
use tightknit_scheduler::cluster::Queues;
use tightknit_topology::Domains;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;

use crate::auth::OriginGuard;
use crate::config::Config;
use crate::error::Error;
use crate::http::{self, HttpState, Security};
use crate::ledger::{ClusterSettings, Ledger};
use crate::measure::{Measurer, measure_by_itself};
use crate::metrics::Metrics;
use crate::relay::Relay;
use crate::routes::{self, App};
use crate::shutdown::{self, ShutdownTrigger};
use crate::store::{self, Lead, StoreError};
use crate::writer::{FOLLOWER_IGNORES_SETTINGS, Writer, WriterThread};

const LISTEN_BACKLOG: u32 = 4096;
/// How long open requests get to finish once the service is told to stop.
const DRAIN_TIME: Duration = Duration::from_secs(3);

/// A service that holds its port, and has recovered its state or follows a leader.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    config: Arc<Config>,
    app: Arc<App>,
    http: Arc<HttpState>,
    writer_thread: WriterThread,
    shutdown: ShutdownTrigger,
}

impl Server {
    /// Claims the port, recovers the state, and only then starts to listen.
    pub async fn start(config: Config) -> Result<Self, Error> {
        let config = Arc::new(config);
        check_exposure(&config)?;
        let security = Security::load(&config)?;

        // Bind before opening the store, so that a port in use leaves the data folder untouched.
        let cannot_listen = |cause| Error::Listen { address: config.listen, cause };
        let socket = bind(config.listen).map_err(cannot_listen)?;
        let address = socket.local_addr().map_err(cannot_listen)?;

        let default_url = own_url(address, &config);
        let url = checked_url(config.advertise_url.as_deref(), &default_url)?;
        let peer_url = checked_url(config.peer_url.as_deref(), &default_url)?;
        let origin_guard = origin_guard(&config, &url, &peer_url);

        let metrics = Arc::new(Metrics::new());
        let Backend { lead, writer, writer_thread } =
            Backend::start(Arc::clone(&config), peer_url, Arc::clone(&metrics)).await?;

        let (trigger, shutdown) = shutdown::channel();
        let http = Arc::new(HttpState {
            security: RwLock::new(Arc::new(security)),
            origin_guard,
            lead: lead.clone(),
            metrics: Arc::clone(&metrics),
            shutdown: shutdown.clone(),
        });
        let measurer = Measurer::new(writer.clone(), config.measure_queue.as_deref());
        let app = Arc::new(App {
            measurer,
            writer,
            url: url.into(),
            lead,
            metrics,
            shutdown,
            relay: Relay::default(),
        });
        let listener = socket.listen(LISTEN_BACKLOG).map_err(cannot_listen)?;
        Ok(Self { listener, address, config, app, http, writer_thread, shutdown: trigger })
    }

    /// The address that the server listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A handle that replaces the server's settings while the server runs.
    pub fn reloader(&self) -> Reloader {
        Reloader {
            config: Arc::clone(&self.config),
            app: Arc::clone(&self.app),
            http: Arc::clone(&self.http),
        }
    }

    pub(crate) fn writer(&self) -> Writer {
        self.app.writer.clone()
    }

    /// Serves until `stop` completes, then finishes open requests and closes the store.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let Self { listener, address, config, app, http, mut writer_thread, shutdown } = self;
        let max_connections = http::connection_limit(config.max_connections);
        let needs_tokens = config.tokens_file.is_some();
        tracing::info!(max_connections, needs_tokens, "listening on {}", own_url(address, &config));

        let measuring = config.automatic_measuring.map(|policy| {
            tokio::spawn(measure_by_itself(app.measurer.clone(), policy, app.lead.clone()))
        });
        let router = routes::router(app, Arc::clone(&http));
        let serving = tokio::spawn(http::serve(listener, router, http, max_connections));
        let outcome = tokio::select! {
            () = stop => Ok(()),
            cause = writer_thread.ended() => match cause {
                Some(cause) => Err(Error::Store(cause.to_string())),
                None => Err(Error::WriterFailed),
            },
        };

        shutdown.fire();
        if let Some(measuring) = measuring {
            measuring.abort();
        }
        if tokio::time::timeout(DRAIN_TIME, serving).await.is_err() {
            tracing::warn!("stopping with requests still open");
        }
        if outcome.is_ok() {
            writer_thread.stop().await;
        }
        tracing::info!("stopped");
        outcome
    }
}

/// Replaces the settings of a running [`Server`].
#[derive(Clone)]
pub struct Reloader {
    config: Arc<Config>,
    app: Arc<App>,
    http: Arc<HttpState>,
}

impl Reloader {
    /// Reads the token file and the certificate files again. If any file is refused, nothing
    /// changes.
    pub fn load_credentials(&self) -> Result<(), Error> {
        self.http.replace_security(Security::load(&self.config)?);
        Ok(())
    }

    /// Replaces the queues and the domains that are given. If either is refused, both stay as they
    /// were. A follower refuses both.
    pub async fn load(
        &self,
        queues: Option<Queues>,
        domains: Option<Domains>,
    ) -> Result<(), Error> {
        let settings = ClusterSettings { queues, domains };
        let is_leader = matches!(*self.app.lead.borrow(), Lead::Own(_));
        if !is_leader {
            if settings.is_empty() {
                return Ok(());
            }
            return Err(Error::Settings(FOLLOWER_IGNORES_SETTINGS.into()));
        }
        let configure = |ledger: &mut Ledger| Ok(ledger.configure(settings)?);
        self.app.writer.call(configure).await.map_err(|problem| Error::Settings(problem.detail))
    }
}

/// The writer on its open store.
struct Backend {
    lead: watch::Receiver<Lead>,
    writer: Writer,
    writer_thread: WriterThread,
}

impl Backend {
    /// Opens the store and recovers the state. Both block, so they run on a thread of their own.
    async fn start(
        config: Arc<Config>,
        peer_url: String,
        metrics: Arc<Metrics>,
    ) -> Result<Self, Error> {
        let start = move || -> Result<Self, StoreError> {
            let store = store::open(&config.storage, &peer_url)?;
            store.report_compaction_to(metrics.compaction_failing.clone());
            let lead = store.lead();
            let (writer, writer_thread) = Writer::start(store, &config, metrics)?;
            Ok(Self { lead, writer, writer_thread })
        };
        match tokio::task::spawn_blocking(start).await {
            Ok(Ok(backend)) => Ok(backend),
            Ok(Err(error)) => Err(Error::Store(error.to_string())),
            // redb may panic on a file that is damaged badly enough.
            Err(_panic) => {
                Err(Error::Store("the store is damaged beyond reading; restore a backup".into()))
            }
        }
    }
}

fn listens_on_loopback(config: &Config) -> bool {
    config.listen.ip().to_canonical().is_loopback()
}

/// Refuses to serve other machines without authentication, unless the operator has allowed it.
fn check_exposure(config: &Config) -> Result<(), Error> {
    if listens_on_loopback(config) {
        return Ok(());
    }
    let checks_tokens = config.tokens_file.is_some();
    let checks_certificates = config.tls.as_ref().is_some_and(|tls| tls.client_ca_file.is_some());
    if !checks_tokens && !checks_certificates && !config.allow_unauthenticated {
        return Err(Error::Exposed(config.listen));
    }
    if checks_tokens && config.tls.is_none() {
        tracing::warn!("without --tls-cert, tokens and secrets cross the network in the clear");
    }
    Ok(())
}

/// Only a service without tokens needs the guard: a foreign page has no token to send.
fn origin_guard(config: &Config, urls: &str, peer_url: &str) -> Option<OriginGuard> {
    if config.tokens_file.is_some() {
        return None;
    }
    Some(OriginGuard::new(listens_on_loopback(config), urls.split(',').chain([peer_url])))
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// A configured URL in the form that a client accepts, or `default` if none is configured.
fn checked_url(configured: Option<&str>, default: &str) -> Result<String, Error> {
    let Some(url) = configured else { return Ok(default.to_owned()) };
    let client = Client::with_access(url, Access::default()).map_err(Error::AdvertiseUrl)?;
    Ok(client.url())
}

/// The URL of a listening address. The host name stands in for `0.0.0.0` and `::`.
fn own_url(address: SocketAddr, config: &Config) -> String {
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    if address.ip().is_unspecified()
        && let Ok(host) = nix::unistd::gethostname()
    {
        return format!("{scheme}://{}:{}", host.display(), address.port());
    }
    format!("{scheme}://{address}")
}
