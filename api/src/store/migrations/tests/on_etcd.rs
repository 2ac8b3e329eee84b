//! Interrupts a migration at each of its transactions, on a real etcd with the default limits.

use std::future::IntoFuture;
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, Uri};
use tempfile::TempDir;
use tokio::sync::oneshot;

use super::*;
use crate::store::Lead;
use crate::{EtcdConfig, Storage};

const DEADLINE: Duration = Duration::from_secs(60);
const TRANSACTION_PATH: &str = "/v3/kv/txn";

/// One member of etcd, which is killed when this is dropped.
struct EtcdServer {
    process: Child,
    address: SocketAddr,
    _data: TempDir,
}

impl EtcdServer {
    fn start() -> Self {
        let data = tempfile::tempdir().unwrap();
        let [address, peer_address] = [listener(), listener()].map(|it| it.local_addr().unwrap());
        let process = Command::new("etcd")
            .arg("--data-dir")
            .arg(data.path())
            .arg(format!("--listen-client-urls=http://{address}"))
            .arg(format!("--advertise-client-urls=http://{address}"))
            .arg(format!("--listen-peer-urls=http://{peer_address}"))
            .arg(format!("--initial-advertise-peer-urls=http://{peer_address}"))
            .arg(format!("--initial-cluster=default=http://{peer_address}"))
            .stderr(Stdio::null())
            .spawn()
            .expect("etcd is on PATH");
        Self { process, address, _data: data }
    }
}

impl Drop for EtcdServer {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

fn listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

fn post(etcd: SocketAddr, path: &str, body: &str) -> (StatusCode, String) {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    let agent: ureq::Agent = config.timeout_global(Some(DEADLINE)).build().into();
    let mut response = agent.post(format!("http://{etcd}{path}")).send(body).unwrap();
    (response.status(), response.body_mut().read_to_string().unwrap())
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    /// etcd gets the transaction only after the next leader has loaded the store.
    RequestIsDelayed,
    /// etcd runs the transaction, and the replica never hears so.
    ReplyIsLost,
}

/// What a proxy between a replica and etcd is to do, and has done.
struct Plan {
    etcd: SocketAddr,
    fault: Fault,
    /// How many more transactions pass before the fault. `None` lets all of them pass.
    transactions_to_pass: Option<usize>,
    /// The body of the transaction that met the fault.
    interrupted: Option<String>,
}

/// A proxy that breaks one transaction. It stops when it is dropped.
struct Proxy {
    address: SocketAddr,
    plan: Arc<Mutex<Plan>>,
    _stop: oneshot::Sender<()>,
}

impl Proxy {
    fn start(etcd: SocketAddr, fault: Fault) -> Self {
        let plan = Plan { etcd, fault, transactions_to_pass: None, interrupted: None };
        let plan = Arc::new(Mutex::new(plan));
        let router = Router::new().fallback(forward).layer(DefaultBodyLimit::disable());
        let router = router.with_state(Arc::clone(&plan));

        let listener = listener();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let (stop, stopped) = oneshot::channel();
        let serve = async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            tokio::spawn(axum::serve(listener, router).into_future());
            stopped.await
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || runtime.block_on(serve));
        Self { address, plan, _stop: stop }
    }
}

async fn forward(
    State(plan): State<Arc<Mutex<Plan>>>,
    uri: Uri,
    body: String,
) -> (StatusCode, String) {
    let mut plan = plan.lock().unwrap();
    if uri.path() == TRANSACTION_PATH
        && let Some(count) = plan.transactions_to_pass
    {
        plan.transactions_to_pass = count.checked_sub(1);
        if count == 0 {
            if plan.fault == Fault::ReplyIsLost {
                post(plan.etcd, TRANSACTION_PATH, &body);
            }
            plan.interrupted = Some(body);
            return (StatusCode::GATEWAY_TIMEOUT, r#"{"code": 4, "message": "test"}"#.into());
        }
    }
    post(plan.etcd, uri.path(), &body)
}

/// Opens the store under `prefix` as a new replica, and waits until that replica leads.
fn new_leader(address: SocketAddr, prefix: &str) -> Box<dyn Store> {
    let config = EtcdConfig { url: format!("etcd://{address}/{prefix}"), ..EtcdConfig::default() };
    let store = crate::store::open(&Storage::Etcd(Box::new(config)), "").unwrap();
    let start = Instant::now();
    while !matches!(*store.lead().borrow(), Lead::Own(_)) {
        assert!(start.elapsed() < DEADLINE, "the replica is never elected");
        std::thread::sleep(Duration::from_millis(20));
    }
    store
}

/// Breaks transaction number `step` of a load that migrates, and lets another replica take over.
/// Returns the format that this successor finds, or `None` if the load has no such step.
fn interrupt(etcd: SocketAddr, fault: Fault, step: usize) -> Option<u32> {
    let prefix = format!("{fault:?}-{step}");
    fill(&mut *new_leader(etcd, &prefix), entries_in_format(1));

    let proxy = Proxy::start(etcd, fault);
    let mut first = new_leader(proxy.address, &prefix);
    proxy.plan.lock().unwrap().transactions_to_pass = Some(step);
    let outcome = load_with(&mut *first, MADE_UP);
    let Some(transaction) = proxy.plan.lock().unwrap().interrupted.take() else {
        outcome.unwrap();
        return None;
    };
    assert!(matches!(outcome, Err(StoreError::EtcdUnreachable(_))));
    drop(first);

    let mut successor = new_leader(etcd, &prefix);
    let format = format_of_whole_store(&mut *successor);
    if fault == Fault::RequestIsDelayed {
        let (status, reply) = post(etcd, TRANSACTION_PATH, &transaction);
        assert!(status.is_success() && !reply.contains(r#""succeeded":true"#), "{reply}");
    }
    assert_migrates(&mut *successor);
    Some(format)
}

#[test]
#[ignore = "needs etcd; tests/stores/run installs it and runs this"]
fn a_migration_may_be_interrupted_at_any_transaction() {
    let etcd = EtcdServer::start();
    for fault in [Fault::RequestIsDelayed, Fault::ReplyIsLost] {
        let formats = Vec::from_iter((0..).map_while(|step| interrupt(etcd.address, fault, step)));
        println!("{fault:?}: formats after each interruption: {formats:?}");
        assert_one_commit_point(&formats);
    }
}
