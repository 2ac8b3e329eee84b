"""What the chart renders for the clusters that the lab cannot be. These tests install nothing."""

import base64

import yaml
from cluster import CHART, run


def render(*values, flags=("--kube-version=1.34.0",)):
    settings = [f"--set={value}" for value in values]
    return run("helm", "template", "tightknit", CHART, "-n", "gpu", *flags, *settings)


def objects(text):
    """By `Kind/name`, without the release's name."""
    found = {}
    for item in filter(None, yaml.safe_load_all(text)):
        name = item["metadata"]["name"].removeprefix("tightknit-")
        found[f"{item['kind']}/{name}"] = item
    return found


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def container(workload):
    return pod_spec(workload)["containers"][0]


def test_the_webhooks_listen_on_a_port_that_firewalls_leave_open():
    cases = {
        "hostNetwork=false": 10250,
        "hostNetwork=true": 7452,
        "controller.webhookPort=9443": 9443,
    }
    for value, port in cases.items():
        found = objects(render(value, "networkPolicy.enabled=true"))
        controller = container(found["Deployment/controller"])
        assert f"--webhook-listen=0.0.0.0:{port}" in controller["args"]
        assert {"name": "webhooks", "containerPort": port} in controller["ports"]
        assert found["Service/controller"]["spec"]["ports"][1]["targetPort"] == "webhooks"
        assert {"port": port} in found["NetworkPolicy/tightknit"]["spec"]["ingress"][1]["ports"]


def test_a_drain_is_blocked_only_on_request():
    def budgets(*values):
        found = objects(render(*values)).items()
        return {name: it["spec"]["maxUnavailable"] for name, it in found if "Budget" in name}

    assert budgets() == {}
    assert budgets(
        "controller.blockEviction=true,service.replicas=3,service.etcd.url=etcd://a"
    ) == {
        "PodDisruptionBudget/controller": 0,
        "PodDisruptionBudget/service": 1,
    }


def test_no_listener_is_left_on_ipv4_alone():
    for mode, count in [("schedule", 3), ("audit", 1)]:
        text = render(f"mode={mode},ipv6=true")
        assert (text.count("listen=[::]:"), text.count("0.0.0.0")) == (count, 0)


def test_the_schedulers_tag_is_a_whole_version():
    for version, tag in [("1.33", "v1.33.0"), ("v1.32.4-gke.1415000", "v1.32.4")]:
        found = objects(render("scheduler.enabled=true", flags=[f"--kube-version={version}"]))
        image = container(found["Deployment/scheduler"])["image"]
        assert image == f"registry.k8s.io/kube-scheduler:{tag}"


def test_without_generated_credentials_each_render_is_the_same():
    values = "scheduler.enabled=true,credentials.tokens=existing"
    existing = "existing,credentials.caBundle=-----BEGIN CERTIFICATE-----"
    for certificates in ["cert-manager", existing]:
        first, second = (render(values, f"credentials.certificates={certificates}") for _ in "12")
        assert first == second
        secrets = {name for name in objects(first) if name.startswith("Secret/")}
        assert secrets == {"Secret/extender", "Secret/scheduler"}


def test_the_recorded_values_have_no_credentials():
    found = objects(render())
    settings = found["ConfigMap/tightknit"]["data"]["values.json"]
    assert yaml.safe_load(settings)["credentials"]["tokens"] == "generated"
    token = base64.b64decode(found["Secret/token-admin"]["data"]["token"]).decode()
    assert token not in settings and found["Secret/tls"]["data"]["tls.key"] not in settings


def test_cert_manager_fills_the_secrets_from_two_authorities():
    found = objects(render("credentials.certificates=cert-manager"))
    authorities = set()
    for name in ["tls", "extender-client"]:
        certificate = found[f"Certificate/{name}"]["spec"]
        assert certificate["secretName"] == f"tightknit-{name}"
        issuer = certificate["issuerRef"]["name"].removeprefix("tightknit-")
        authorities.add(found[f"Issuer/{issuer}"]["spec"]["ca"]["secretName"])
    made = {found[f"Certificate/{side}-ca"]["spec"]["secretName"] for side in ["server", "client"]}
    assert authorities == made and len(made) == 2
    assert "tightknit-controller.gpu.svc" in found["Certificate/tls"]["spec"]["dnsNames"]
    webhooks = found["MutatingWebhookConfiguration/tightknit.gpu"]
    assert (
        webhooks["metadata"]["annotations"]["cert-manager.io/inject-ca-from"] == "gpu/tightknit-tls"
    )
    assert all("caBundle" not in webhook["clientConfig"] for webhook in webhooks["webhooks"])


def test_etcds_password_comes_from_a_secret():
    values = "service.etcd.url=etcd://a,service.etcd.user=gpus,service.etcd.passwordSecret=login"
    service = objects(render(values))["StatefulSet/tightknit"]
    arguments = container(service)["args"]
    assert {"--etcd-user=gpus", "--etcd-password-file=/etcd-login/password"} <= set(arguments)
    (mount,) = (it for it in container(service)["volumeMounts"] if it["mountPath"] == "/etcd-login")
    assert {"name": mount["name"], "secret": {"secretName": "login"}} in pod_spec(service)[
        "volumes"
    ]
    refusal = run("helm", "template", CHART, "--set=service.etcd.user=gpus", check=False)
    assert "set both" in refusal


def test_the_node_pods_are_privileged_only_on_request():
    def audit(*values):
        return objects(render("mode=audit", *values))["DaemonSet/audit"]

    assert "privileged" not in container(audit())["securityContext"]
    assert container(audit("node.privileged=true"))["securityContext"]["privileged"]
    on_gke = audit("node.driverDir=/home/kubernetes/bin/nvidia")
    assert container(on_gke)["securityContext"]["privileged"]
    assert "cloud.google.com/gke-accelerator" in str(pod_spec(on_gke)["affinity"])
    assert pod_spec(on_gke)["volumes"][1]["hostPath"]["path"] == "/home/kubernetes/bin/nvidia"


def test_the_gpu_operator_is_found_by_its_kind():
    def follows_operator(*values, kind="nvidia.com/v1/ClusterPolicy"):
        found = objects(render(*values, flags=["--kube-version=1.34.0", f"--api-versions={kind}"]))
        return "initContainers" in pod_spec(found["DaemonSet/device-plugin"])

    assert follows_operator()
    assert not follows_operator(kind="example.com/v1/Other")
    for value in ["node.gpuOperator=false", "node.cdi=nvidia.com/gpu", "simulated.enabled=true"]:
        assert not follows_operator(value)
