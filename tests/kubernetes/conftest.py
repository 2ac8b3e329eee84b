"""One cluster and one install for all tests, which run in the order of their files."""

import shutil

import pytest
from cluster import BINARY, STATE, create, kubectl, lab, restart_scheduler, until
from release import HOST, Service, allocatable, helm, import_image, secret


@pytest.fixture(scope="session")
def node():
    """The kubelet, with the images and the volume that the chart needs."""
    lab("up-node")
    import_image("tightknit", BINARY)
    import_image("kube-scheduler", shutil.which("kube-scheduler"))
    with open("/etc/hosts", "a") as hosts:
        hosts.write(f"127.0.0.1 {HOST} tightknit-controller.gpu.svc\n")
    (STATE / "volume").mkdir()
    (STATE / "volume").chmod(0o777)
    volume = {
        "capacity": {"storage": "2Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": f"{STATE}/volume"},
    }
    create(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": "state"},
            "spec": volume,
        }
    )


@pytest.fixture(scope="session")
def installed(node):
    try:
        helm("install")
    except AssertionError:
        print(account_of_cluster())
        raise
    restart_scheduler(secret("extender", "extender.yaml"))
    service = Service()
    until(lambda: allocatable() == "8" and service.node().get("agent") == "reporting")
    return service


@pytest.fixture
def service(installed):
    """Each test leaves no pod, and that must leave nothing in the ledger."""
    yield installed
    kubectl("delete jobs,statefulsets --all")
    kubectl("delete pods --all --force")
    until(lambda: not installed.tenants() and not installed.allocations())


def account_of_cluster():
    events = "get events -A --field-selector type=Warning,reason!=MissingClusterDNS"
    logs = "-n gpu logs -l app.kubernetes.io/name=tightknit --prefix --tail=15 --ignore-errors"
    return "\n".join(kubectl(line, check=False) for line in ["get pods -A -o wide", events, logs])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections.append(("the cluster", account_of_cluster()[-20_000:]))
    return report
