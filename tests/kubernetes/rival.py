"""Another device plugin, with no preference."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

FOLDER = "unix:///var/lib/kubelet/device-plugins"


def field(number, content):
    """Encodes a length-delimited protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(content)]) + content


@contextmanager
def rival_plugin(ids=(b"0", b"4")):
    """By default it offers only GPUs 0 and 4, on different sockets."""
    stopped = threading.Event()

    def list_and_watch(*_):
        yield b"".join(field(1, field(1, gpu) + field(2, b"Healthy")) for gpu in ids)
        stopped.wait(600)

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(lambda *_: field(1, b"")),
    }
    server = grpc.server(
        ThreadPoolExecutor(4),
        [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)],
    )
    server.add_insecure_port(f"{FOLDER}/rival.sock")
    server.start()
    try:
        with grpc.insecure_channel(f"{FOLDER}/kubelet.sock") as kubelet:
            registration = (
                field(1, b"v1beta1") + field(2, b"rival.sock") + field(3, b"nvidia.com/gpu")
            )
            kubelet.unary_unary("/v1beta1.Registration/Register")(registration, timeout=30)
        yield
    finally:
        stopped.set()
        server.stop(0)
