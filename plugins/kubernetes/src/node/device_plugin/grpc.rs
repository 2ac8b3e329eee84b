//! The gRPC server that the kubelet calls. It routes each call to its function in `handlers`.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use futures_util::{Stream, StreamExt, future, stream};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use prost::Message;
use tokio::net::UnixListener;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tonic::Status;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;

use super::handlers::{self, PluginState};
use crate::node::kubelet::messages::{Device, List};

/// Serves until the kubelet closes its `ListAndWatch` stream.
pub async fn serve(listener: UnixListener, state: PluginState) {
    let stream_closed = Arc::new(Notify::new());
    let router = router(state, Arc::clone(&stream_closed));
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = stream_closed.notified() => return,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => {
                let Ok((stream, _)) = accepted else { return };
                let http = http2::Builder::new(TokioExecutor::new());
                let service = TowerToHyperService::new(router.clone());
                connections.spawn(http.serve_connection(TokioIo::new(stream), service));
            }
        }
    }
}

fn router(state: PluginState, stream_closed: Arc<Notify>) -> Router {
    let watch = move |State(state): State<PluginState>, request| {
        list_and_watch(state, NotifyOnDrop(stream_closed), request)
    };
    Router::new()
        .route("/v1beta1.DevicePlugin/GetDevicePluginOptions", unary(handlers::get_options))
        .route("/v1beta1.DevicePlugin/ListAndWatch", post(watch))
        .route(
            "/v1beta1.DevicePlugin/GetPreferredAllocation",
            unary(handlers::get_preferred_allocation),
        )
        .route("/v1beta1.DevicePlugin/Allocate", unary(handlers::allocate))
        .route("/v1beta1.DevicePlugin/PreStartContainer", unary(handlers::pre_start_container))
        .with_state(state)
}

/// Makes a route of a handler that takes one message and returns one.
fn unary<In, Out, Fut>(handler: fn(PluginState, In) -> Fut) -> MethodRouter<PluginState>
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    Fut: Future<Output = Result<Out, Status>> + Send + 'static,
{
    post(move |State(state): State<PluginState>, request: Request| async move {
        let service = tower::service_fn(move |request: tonic::Request<In>| {
            let reply = handler(state.clone(), request.into_inner());
            async { reply.await.map(tonic::Response::new) }
        });
        Grpc::new(ProstCodec::<Out, In>::default()).unary(service, request).await.into_response()
    })
}

/// Is kept inside a stream, to notify when that stream is closed.
struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

async fn list_and_watch(state: PluginState, guard: NotifyOnDrop, request: Request) -> Response {
    let guard = Arc::new(guard);
    let service = tower::service_fn(move |_: tonic::Request<()>| {
        let lists = device_lists(state.clone(), Arc::clone(&guard));
        future::ok::<_, Status>(tonic::Response::new(lists.boxed()))
    });
    Grpc::new(ProstCodec::default()).server_streaming(service, request).await.into_response()
}

/// Yields the list of devices at once, and again at each change.
fn device_lists(
    mut state: PluginState,
    guard: Arc<NotifyOnDrop>,
) -> impl Stream<Item = Result<List<Device>, Status>> {
    state.devices.mark_changed();
    stream::unfold((state, guard), |(mut state, guard)| async move {
        state.devices.changed().await.ok()?;
        let devices = Arc::clone(&state.devices.borrow_and_update());
        let list = handlers::list_devices(&state, &devices);
        Some((Ok(list), (state, guard)))
    })
}
