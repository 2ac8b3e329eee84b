//! A gRPC client of this node's kubelet.

pub mod messages;

use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper::Uri;
use hyper::client::conn::http2;
use hyper::http::uri::PathAndQuery;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

use crate::error::Error;
use crate::resource_api::GPU_DRIVER;
use messages::{ContainerDevices, DevicePluginOptions, List, PodResources, RegisterRequest};

/// The deadline of a call. To register us the kubelet calls us back, and waits 10 s for that.
const CALL_TIMEOUT: Duration = Duration::from_secs(12);
const MAX_REPLY_BYTES: usize = 16 << 20;

/// The optional calls that our device plugin answers.
pub const PLUGIN_OPTIONS: DevicePluginOptions =
    DevicePluginOptions { get_preferred_allocation_available: true };

/// A kubelet, and the resource under which it hands out GPUs.
#[derive(Debug, Clone)]
pub struct Kubelet {
    /// The kubelet's root folder.
    pub folder: PathBuf,
    /// The resource's name, such as `nvidia.com/gpu`.
    pub resource: String,
}

/// The devices that the kubelet has given one container.
pub struct Assignment {
    /// `namespace/pod`.
    pub pod: String,
    pub container: String,
    /// A device of a claim is `driver/name`.
    pub ids: Vec<String>,
    /// The names of the claims that any of the devices come from.
    pub claims: Vec<String>,
}

impl Kubelet {
    /// The folder with the sockets of the kubelet and of all device plugins.
    pub(super) fn plugin_folder(&self) -> PathBuf {
        self.folder.join("device-plugins/")
    }

    fn pod_resources_socket(&self) -> PathBuf {
        self.folder.join("pod-resources/kubelet.sock")
    }

    /// Registers the device plugin that listens on `socket_name` in the plugin folder.
    pub(super) async fn register(&self, resource: &str, socket_name: &str) -> Result<(), Error> {
        let request = RegisterRequest {
            version: "v1beta1".into(),
            endpoint: socket_name.into(),
            resource_name: resource.into(),
            options: Some(PLUGIN_OPTIONS),
        };
        let socket = self.plugin_folder().join("kubelet.sock");
        call(&socket, "/v1beta1.Registration/Register", request).await
    }

    /// Whether a resource is that of GPUs, or that of their time slices.
    fn is_gpu_resource(&self, name: &str) -> bool {
        name == self.resource || name.strip_suffix(".shared") == Some(&self.resource)
    }

    /// The containers that have GPUs, sorted by pod and name.
    pub(super) async fn assignments(&self) -> Result<Vec<Assignment>, Error> {
        let pods: List<PodResources> =
            call(&self.pod_resources_socket(), "/v1.PodResourcesLister/List", ()).await?;
        let mut assignments = Vec::new();
        for pod in pods.items {
            for container in pod.containers {
                let mut ids: Vec<String> = container
                    .devices
                    .into_iter()
                    .filter(|devices| self.is_gpu_resource(&devices.resource_name))
                    .flat_map(|devices| devices.ids)
                    .collect();
                let mut claims = Vec::new();
                for claim in container.dynamic_resources {
                    for device in claim.claim_resources {
                        if device.driver_name == GPU_DRIVER {
                            ids.push(format!("{GPU_DRIVER}/{}", device.device_name));
                            claims.push(claim.claim_name.clone());
                        }
                    }
                }
                claims.dedup();
                if ids.is_empty() {
                    continue;
                }
                let pod = format!("{}/{}", pod.namespace, pod.name);
                assignments.push(Assignment { pod, container: container.name, ids, claims });
            }
        }
        assignments.sort_by(|a, b| (&a.pod, &a.container).cmp(&(&b.pod, &b.container)));
        Ok(assignments)
    }

    /// The healthy devices of all plugins that are connected.
    pub(super) async fn allocatable_devices(&self) -> Result<Vec<ContainerDevices>, Error> {
        let method = "/v1.PodResourcesLister/GetAllocatableResources";
        let devices: List<ContainerDevices> =
            call(&self.pod_resources_socket(), method, ()).await?;
        Ok(devices.items)
    }
}

/// Makes one call, with a deadline.
async fn call<Reply: Message + Default + 'static>(
    socket: &Path,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<Reply, Error> {
    let cause = match timeout(CALL_TIMEOUT, connect_and_call(socket, method, request)).await {
        Ok(Ok(reply)) => return Ok(reply),
        Ok(Err(cause)) => cause,
        Err(_) => format!("no answer within {} s", CALL_TIMEOUT.as_secs()),
    };
    Err(Error::Failed(format!("cannot call the kubelet at {}: {cause}", socket.display())))
}

/// Each call has its own connection, since a restarted kubelet makes its sockets anew.
async fn connect_and_call<Reply: Message + Default + 'static>(
    socket: &Path,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<Reply, String> {
    let stream = UnixStream::connect(socket).await.map_err(|error| {
        format!("{error}; run as root on a node whose kubelet is up, or set --kubelet-dir")
    })?;
    let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(|error| error.to_string())?;
    tokio::spawn(connection);

    let transport = tower::service_fn(move |request: hyper::Request<tonic::body::Body>| {
        sender.send_request(request)
    });
    let mut grpc = Grpc::with_origin(transport, Uri::from_static("http://localhost"))
        .max_decoding_message_size(MAX_REPLY_BYTES);
    let path = PathAndQuery::from_static(method);
    match grpc.unary(tonic::Request::new(request), path, ProstCodec::default()).await {
        Ok(response) => Ok(response.into_inner()),
        Err(status) => Err(status.message().to_owned()),
    }
}
