//! Calls to this node's kubelet.

pub(crate) mod messages;

use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper::Uri;
use hyper::http::uri::PathAndQuery;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixStream;
use tonic_prost::ProstCodec;

use crate::Error;
use messages::{List, Options, PodResources, Registration, ResourceDevices};

/// To register, the kubelet calls us back, and waits 10 s for that.
const CALL_TIME: Duration = Duration::from_secs(12);
const MAX_REPLY_BYTES: usize = 16 << 20;

/// A kubelet, and the resource under which it hands out GPUs.
#[derive(Debug, Clone)]
pub struct Kubelet {
    /// Its root folder.
    pub folder: PathBuf,
    /// Such as `nvidia.com/gpu`.
    pub resource: String,
}

/// The devices of one container.
pub(crate) struct Assignment {
    /// `namespace/pod`.
    pub pod: String,
    pub container: String,
    pub ids: Vec<String>,
}

pub(crate) const OPTIONS: Options = Options { get_preferred_allocation_available: true };

impl Kubelet {
    pub(crate) fn plugin_socket(&self, name: &str) -> PathBuf {
        self.folder.join("device-plugins").join(name)
    }

    pub(crate) async fn register(&self, socket_name: &str) -> Result<(), Error> {
        let registration = Registration {
            version: "v1beta1".into(),
            endpoint: socket_name.into(),
            resource_name: self.resource.clone(),
            options: Some(OPTIONS),
        };
        call(&self.plugin_socket("kubelet.sock"), "/v1beta1.Registration/Register", registration)
            .await
    }

    /// The containers that have GPUs, by pod and name.
    pub(crate) async fn assignments(&self) -> Result<Vec<Assignment>, Error> {
        let pods: List<PodResources> = self.read("/v1.PodResourcesLister/List").await?;
        let mut all = Vec::new();
        for PodResources { name, namespace, containers } in pods.items {
            for container in containers {
                let own =
                    container.devices.into_iter().filter(|own| own.resource_name == self.resource);
                let ids = Vec::from_iter(own.flat_map(|devices| devices.ids));
                if !ids.is_empty() {
                    all.push(Assignment {
                        pod: format!("{namespace}/{name}"),
                        container: container.name,
                        ids,
                    });
                }
            }
        }
        all.sort_by(|a, b| (&a.pod, &a.container).cmp(&(&b.pod, &b.container)));
        Ok(all)
    }

    /// The healthy devices of all plugins that are connected now.
    pub(crate) async fn offered(&self) -> Result<Vec<ResourceDevices>, Error> {
        let list: List<_> = self.read("/v1.PodResourcesLister/GetAllocatableResources").await?;
        Ok(list.items)
    }

    async fn read<R: Message + Default + 'static>(&self, method: &'static str) -> Result<R, Error> {
        call(&self.folder.join("pod-resources/kubelet.sock"), method, ()).await
    }
}

/// Each call has its own connection, since a restarted kubelet makes its sockets anew.
async fn call<R: Message + Default + 'static>(
    socket: &Path,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<R, Error> {
    let exchange = async {
        let stream = UnixStream::connect(socket).await.map_err(|error| {
            format!("{error}; run as root on a node whose kubelet is up, or set --kubelet-dir")
        })?;
        let handshake =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(|error| error.to_string())?;
        tokio::spawn(connection);
        let send = tower::service_fn(move |request: hyper::Request<tonic::body::Body>| {
            sender.send_request(request)
        });
        let mut grpc = tonic::client::Grpc::with_origin(send, Uri::from_static("http://localhost"))
            .max_decoding_message_size(MAX_REPLY_BYTES);
        let reply = grpc.unary(
            tonic::Request::new(request),
            PathAndQuery::from_static(method),
            ProstCodec::default(),
        );
        reply.await.map(tonic::Response::into_inner).map_err(|status| status.message().to_owned())
    };
    let late = |_| Err(format!("no answer within {} s", CALL_TIME.as_secs()));
    let outcome = tokio::time::timeout(CALL_TIME, exchange).await.unwrap_or_else(late);
    outcome.map_err(|cause| {
        Error::Failed(format!("cannot call the kubelet at {}: {cause}", socket.display()))
    })
}
