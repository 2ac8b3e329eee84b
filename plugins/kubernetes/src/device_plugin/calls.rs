//! Answers the kubelet's calls.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, post};
use futures_util::{StreamExt, future, stream};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use prost::Message;
use tightknit_topology::Withheld;
use tightknit_topology::shared::ids;
use tokio::net::UnixListener;
use tokio::sync::Notify;
use tokio::task::{JoinSet, spawn_blocking};
use tonic::Status;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;

use super::Exposure;
use crate::devices::{Devices, Watched};
use crate::kubelet::OPTIONS;
use crate::kubelet::messages::{Choice, ContainerSetup, Device, Ids, List, NumaNode};

/// The kubelet admits no pod while it waits for a preference.
/// The most that Linux has.
const MAX_NUMA_NODES: usize = 1024;
const CHOICE_TIME: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Answers {
    pub devices: Watched,
    pub exposure: Exposure,
    pub allocated: Arc<Notify>,
}

/// Returns when the kubelet stops listening to our health reports.
pub async fn serve(listener: UnixListener, answers: Answers) {
    let hung_up = Arc::new(Notify::new());
    let signal = Arc::clone(&hung_up);
    let watch = move |State(answers): State<Answers>, request| {
        list_and_watch(answers.devices, HangUp(signal), request)
    };
    let router = Router::new()
        .route(
            "/v1beta1.DevicePlugin/GetDevicePluginOptions",
            unary(|_, (): ()| future::ok(OPTIONS)),
        )
        .route("/v1beta1.DevicePlugin/ListAndWatch", post(watch))
        .route("/v1beta1.DevicePlugin/GetPreferredAllocation", unary(prefer))
        .route("/v1beta1.DevicePlugin/Allocate", unary(allocate))
        .route("/v1beta1.DevicePlugin/PreStartContainer", unary(|_, (): ()| future::ok(())))
        .with_state(answers);
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = hung_up.notified() => return,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => {
                let Ok((stream, _)) = accepted else { return };
                let http = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                connections.spawn(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone())));
            }
        }
    }
}

fn unary<Q, R, F>(answer: fn(Answers, Q) -> F) -> MethodRouter<Answers>
where
    Q: Message + Default + 'static,
    R: Message + 'static,
    F: Future<Output = Result<R, Status>> + Send + 'static,
{
    post(move |State(answers): State<Answers>, request: Request| async move {
        let service = tower::service_fn(move |request: tonic::Request<Q>| {
            let reply = answer(answers.clone(), request.into_inner());
            async { reply.await.map(tonic::Response::new) }
        });
        Grpc::new(ProstCodec::<R, Q>::default()).unary(service, request).await.into_response()
    })
}

struct HangUp(Arc<Notify>);

impl Drop for HangUp {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

async fn list_and_watch(
    mut devices: Watched,
    hang_up: HangUp,
    request: Request,
) -> axum::response::Response {
    devices.mark_changed();
    let hang_up = Arc::new(hang_up);
    let service = tower::service_fn(move |_: tonic::Request<()>| {
        let lists = stream::unfold(
            (devices.clone(), Arc::clone(&hang_up)),
            |(mut devices, hang_up)| async {
                devices.changed().await.ok()?;
                let list = listed(&devices.borrow_and_update());
                Some((Ok::<_, Status>(list), (devices, hang_up)))
            },
        );
        future::ok::<_, Status>(tonic::Response::new(lists.boxed()))
    });
    Grpc::new(ProstCodec::default()).server_streaming(service, request).await.into_response()
}

/// A GPU in MIG mode is left to the plugin that hands out its instances.
fn listed(devices: &Devices) -> List<Device> {
    let whole =
        devices.topology.gpus().enumerate().filter(|(_, gpu)| gpu.withheld != Some(Withheld::Mig));
    let items = whole.map(|(index, gpu)| {
        let numa = ids(gpu.numa.as_deref().unwrap_or_default()).take(MAX_NUMA_NODES);
        let items = Vec::from_iter(numa.map(|id| NumaNode { id: id.into() }));
        Device {
            id: devices.id(index),
            health: if devices.healthy().contains(index) { "Healthy" } else { "Unhealthy" }.into(),
            topology: (!items.is_empty()).then_some(List { items }),
        }
    });
    List { items: items.collect() }
}

/// An error here would fail the pod, so the worst answer is no preference.
async fn prefer(answers: Answers, choices: List<Choice>) -> Result<List<Ids>, Status> {
    let (devices, count) = (Arc::clone(&answers.devices.borrow()), choices.items.len());
    let choose = spawn_blocking(move || {
        let best = |choice: &Choice| {
            devices.best(choice.size.try_into().ok()?, &choice.available, &choice.must_include)
        };
        Vec::from_iter(
            choices.items.iter().map(|choice| Ids { ids: best(choice).unwrap_or_default() }),
        )
    });
    let items = tokio::time::timeout(CHOICE_TIME, choose).await.ok().and_then(Result::ok);
    if items.as_ref().is_none_or(|items| items.iter().any(|set| set.ids.is_empty())) {
        tracing::warn!("found no set among the GPUs that the kubelet offers; it chooses by itself");
    }
    Ok(List { items: items.unwrap_or_else(|| vec![Ids::default(); count]) })
}

async fn allocate(answers: Answers, containers: List<Ids>) -> Result<List<ContainerSetup>, Status> {
    let devices = Arc::clone(&answers.devices.borrow());
    let setup = |Ids { ids }: &Ids| {
        if let Some(id) = ids.iter().find(|id| devices.index(id).is_none()) {
            return Err(Status::not_found(format!(
                "this node has no GPU {id:?} any more; create the pod again"
            )));
        }
        let gpus = devices.set(ids);
        tracing::info!(%gpus, cost = devices.solver.cost(gpus), "the kubelet gave a container GPUs");
        Ok(answers.exposure.setup(&devices, gpus))
    };
    let items = containers.items.iter().map(setup).collect::<Result<_, _>>()?;
    answers.allocated.notify_one();
    Ok(List { items })
}
