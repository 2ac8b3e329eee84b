"""Installs on clusters as they are run. Each test builds on the last."""

import json

from cluster import BINARY, ROOT, STATE, create, get, kubectl, pod, run, until
from release import Service, allocatable, check, described, gpus_inside, helm, helm_test, secret


def plugin_pods():
    return get("-n gpu pods -l app.kubernetes.io/component=device-plugin")["items"]


def test_the_node_pods_leave_while_the_operator_upgrades_the_driver(installed):
    label = "label --overwrite node lab nvidia.com/gpu.deploy.device-plugin"
    assert plugin_pods()
    kubectl(f"{label}=paused-for-driver-upgrade")
    until(lambda: not plugin_pods() and allocatable() == "0")
    kubectl(f"{label}=true")
    until(lambda: allocatable() == "8")


def try_pod(namespace, spec):
    """The API server's answer to a dry run."""
    trial = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
    return kubectl(
        f"-n {namespace} create --dry-run=server -f -", stdin=json.dumps(trial), check=False
    )


def test_only_the_charts_quota_admits_a_critical_pod(installed):
    spec = pod("critical", 0, priorityClassName="system-node-critical")["spec"]
    assert "insufficient quota to match these scopes" in try_pod("default", spec)
    assert "created" in try_pod("gpu", spec)


def test_only_the_node_pods_need_a_privileged_namespace(installed):
    kubectl("label namespace gpu pod-security.kubernetes.io/enforce=restricted")
    answers = {}
    for workload in [
        "statefulset/tightknit",
        "deployment/tightknit-controller",
        "daemonset/tightknit-device-plugin",
    ]:
        spec = get(f"-n gpu {workload}")["spec"]["template"]["spec"]
        spec["hostNetwork"] = False
        # The StatefulSet adds this volume to its pods.
        spec["volumes"].append({"name": "data", "emptyDir": {}})
        answers[workload] = try_pod("gpu", spec)
    assert "hostPath" in check()["pod-security"]["summary"]
    kubectl("label --overwrite namespace gpu pod-security.kubernetes.io/enforce=privileged")
    assert "violates PodSecurity" in answers.pop("daemonset/tightknit-device-plugin")
    assert all("created" in answer for answer in answers.values()), answers


def test_the_check_says_what_it_may_not_read(installed):
    kubectl("create serviceaccount onlooker")
    settings = json.loads(kubectl("config view --raw -o json"))
    settings["users"][0]["user"] = {"token": kubectl("create token onlooker").strip()}
    (STATE / "onlooker.conf").write_text(json.dumps(settings))
    as_onlooker = {"KUBECONFIG": f"{STATE}/onlooker.conf"}
    refusal = run(BINARY, "kube", "check", check=False, env=as_onlooker)
    assert "cannot see whether the release is installed" in refusal
    kubectl(
        "-n gpu create rolebinding onlooker --clusterrole=view --serviceaccount=default:onlooker"
    )
    until(
        lambda: "yes" in kubectl("-n gpu auth can-i get configmaps", check=False, env=as_onlooker)
    )
    problems = check(env=as_onlooker)
    assert "forbidden" in problems["not-checked"]["summary"]
    assert all(problem["severity"] == "warning" for problem in problems.values())


def test_an_upgrade_from_the_released_chart_keeps_tokens_ledger_and_pods(installed):
    kubectl("delete pods --all --force")
    run("helm", "uninstall", "tightknit", "-n", "gpu", "--wait", "--no-hooks")
    # That chart has no quota for its priority class.
    helm(
        "install",
        "node.priorityClassName=",
        chart=ROOT / "tests/kubernetes/released-chart-0.1.0.tgz",
    )
    service = Service()
    until(lambda: allocatable() == "8" and service.node().get("agent") == "reporting")
    create(pod("steady", 2))
    gpus = gpus_inside("steady")
    assert service.call("PUT", "nodes/kept", {"links": [["X"]], "simulated": True})[0] == 201
    before = get("pod steady")["status"]["containerStatuses"]

    assert "unknown-values" in check()

    # The old values lack every key that is new.
    helm("upgrade --reuse-values")
    assert "unknown-values" not in check()
    assert service.call("GET", "nodes/kept")[0] == 200
    until(lambda: service.tenants() == {"default/steady": gpus})
    assert get("pod steady")["status"]["containerStatuses"] == before
    kubectl("delete pod steady")
    assert service.call("DELETE", "nodes/kept")[0] == 204


def test_secrets_that_helm_made_go_on_as_existing_ones(installed):
    service = Service()
    (STATE / "ca.pem").write_text(secret("tls", "ca.crt"))
    kubectl(
        "-n gpu annotate secrets -l app.kubernetes.io/component=credentials helm.sh/resource-policy=keep"
    )
    helm(
        f"upgrade --set-file=credentials.caBundle={STATE}/ca.pem",
        "credentials.certificates=existing,credentials.tokens=existing,scheduler.enabled=true",
    )
    assert service.call("GET", "nodes/lab")[0] == 200
    # This event takes the webhook, and the second scheduler's call of the extender.
    create(pod("typo", 1, None, {"tightknit/require": "nvlnk"}))
    described("typo", "Tightknit: tightknit/require")
    kubectl("delete pod typo")


def test_helm_test_calls_each_webhook_and_fails_if_it_cannot(installed):
    def calls(webhook):
        lines = kubectl("get --raw /metrics").splitlines()
        series = 'apiserver_admission_webhook_request_total{code="200",'
        series += f'name="{webhook}.tightknit.internal"'
        return sum(int(line.split()[-1]) for line in lines if line.startswith(series))

    before = {webhook: calls(webhook) for webhook in ["test", "test-queue", "gang"]}
    assert helm_test().count("Succeeded") == 2
    assert all(calls(webhook) > count for webhook, count in before.items())
    assert not check()
    kubectl("-n gpu scale --replicas=0 deployment/tightknit-controller")
    until(lambda: not get("-n gpu pods -l app.kubernetes.io/component=controller")["items"])
    assert 'failed calling webhook "test.tightknit.internal"' in helm_test()
    assert "tightknit-controller has 0 of 1 pods ready" in check()["not-ready"]["summary"]
    kubectl("-n gpu scale --replicas=1 deployment/tightknit-controller")
