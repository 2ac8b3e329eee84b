"""The chart on a pod network with kube-proxy and cluster DNS, behind a firewall.

Its certificates come from cert-manager's stand-in, and two replicas share an etcd that asks for a
password. Each test builds on the last.
"""

import copy
import ipaddress
import os
import shutil
import subprocess

import cert_manager
import pytest
from cluster import BINARY, STATE, create, get, kubectl, lab, pod, run, until
from release import Service, allocatable, check, described, helm, helm_test, import_image, running
from test_2_gangs import example_job, verified_ranks

IS_IPV6 = os.environ["KUBE_LAB_NETWORK"] == "ipv6"
ETCD = "[2001:db8::1]:2479" if IS_IPV6 else "192.0.2.1:2479"
VALUES = [
    f"hostNetwork=false,ipv6={IS_IPV6},scheduler.enabled=true,credentials.certificates=cert-manager",
    f"service.replicas=2,service.etcd.url=etcd://{ETCD}/gpus",
    "service.etcd.user=gpus,service.etcd.passwordSecret=etcd-login",
]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    lab("up-node")
    import_image("tightknit", BINARY)
    import_image("kube-scheduler", shutil.which("kube-scheduler"))
    raise_firewall()
    command = f"""etcd --data-dir={STATE}/our-etcd --listen-peer-urls=http://127.0.0.1:2480
        --listen-client-urls=http://{ETCD} --advertise-client-urls=http://{ETCD} --bcrypt-cost=4"""
    with (STATE / "log/our-etcd.log").open("w") as log:
        etcd = subprocess.Popen(command.split(), stderr=log)
    until(lambda: "is healthy" in etcdctl("endpoint health", check=False))
    yield
    etcd.kill()
    etcd.wait()


def raise_firewall():
    """The API server, which has no pod, reaches the pods behind a Service only on 443 and 10250."""
    (services,) = get("servicecidr kubernetes")["spec"]["cidrs"]
    family = "ip6" if IS_IPV6 else "ip"
    # This chain comes after kube-proxy's, so the port is the pod's.
    rules = f"""table {family} firewall {{
        chain output {{
            type filter hook output priority 0
            ct state new ct original {family} daddr {services} tcp dport != {{ 443, 10250 }} drop
        }}
    }}"""
    run("nft", "--file", "-", stdin=rules)


def etcdctl(line, **options):
    return run("etcdctl", f"--endpoints={ETCD}", *line.split(), **options)


def test_the_check_names_what_an_install_would_lack():
    by_default = check()
    assert by_default["storage"]["severity"] == "fault"
    assert [it["set"] for it in by_default.values() if it["set"]] == [["ipv6=true"]] * IS_IPV6
    (STATE / "values.yaml").write_text("simulated: {enabled: true}\nimage: {repository: ours}\n")
    flags = [f"--values={STATE}/values.yaml", *(f"--set={value}" for value in VALUES)]
    assert set(check(*flags)) == {"cert-manager", "secrets"}
    assert "error: the check found 2 faults" in run(BINARY, "kube", "check", *flags, check=False)

    cert_manager.install()
    kubectl("create namespace gpu")
    kubectl("-n gpu create secret generic etcd-login --from-literal=password=open-sesame")
    until(lambda: not check(*flags))
    assert run(BINARY, "kube", "check", *flags) == (
        "Release tightknit in namespace gpu: not installed, 1 simulated GPU node, "
        "0 faults, 0 warnings.\n"
    )
    assert not get("-A pods")["items"]


def test_two_replicas_log_in_to_etcd_and_reach_each_other_by_name():
    for line in [
        "user add root:secret",
        "user add gpus:open-sesame",
        "role add gpus",
        "role grant-permission gpus --prefix readwrite /gpus/",
        "user grant-role gpus gpus",
        "auth enable",
    ]:
        etcdctl(line)
    helm("install", *VALUES, wait=False)
    cert_manager.reconcile("gpu")
    kubectl("-n gpu rollout status --timeout=150s statefulset,deployment,daemonset")
    for replica in range(2):
        service = Service(f"tightknit-{replica}.tightknit-peers.gpu.svc")
        until(lambda service=service: service.node().get("agent") == "reporting")
    assert "user name is empty" in etcdctl("get --prefix /gpus/", check=False)
    assert "/gpus/data/" in etcdctl("--user=gpus:open-sesame get --prefix --keys-only /gpus/")


def test_the_webhooks_and_the_extender_work_through_the_firewall():
    until(lambda: allocatable() == "8" and not check())
    assert helm_test().count("Succeeded") == 2
    # This event takes the second scheduler's call of the extender, with cert-manager's certificate.
    create(pod("typo", 1, None, {"tightknit/require": "nvlnk"}, hostNetwork=False))
    described("typo", "Tightknit: tightknit/require")
    kubectl("delete pod typo")


def test_the_pods_of_a_gang_find_each_other_on_the_pod_network():
    template = example_job("apart")["spec"]["template"]
    del template["spec"]["hostNetwork"], template["spec"]["hostIPC"]
    members = []
    for index in range(3):
        member = {"apiVersion": "v1", "kind": "Pod"} | copy.deepcopy(template)
        member["metadata"]["name"] = f"apart-{index}"
        member["metadata"]["labels"]["job-name"] = "apart"
        members.append(member)
    # The first pod gets no address until this exists, so the others find no such name at first.
    members[0]["spec"]["volumes"] = [{"name": "late", "configMap": {"name": "late"}}]
    members[0]["spec"]["containers"][0]["volumeMounts"] = [{"name": "late", "mountPath": "/late"}]
    create(*members)
    running("apart-1")
    running("apart-2")
    assert "podIP" not in get("pod apart-0")["status"]
    kubectl("create configmap late")
    until(lambda: verified_ranks("apart") == list(range(6)))

    statuses = [get(f"pod apart-{index}")["status"] for index in range(3)]
    addresses = {ipaddress.ip_address(status["podIP"]) for status in statuses}
    assert len(addresses) == 3 and {it.version for it in addresses} == {6 if IS_IPV6 else 4}
    assert all(status["podIP"] != status["hostIP"] for status in statuses)
    kubectl("delete pods --all --force")


def test_the_check_names_the_port_that_the_firewall_closes():
    helm("upgrade", *VALUES, "controller.webhookPort=7452")
    assert check()["webhooks"]["set"] == ["controller.webhookPort=0"]
    assert "failed calling webhook" in helm_test()
    # So it is the firewall, and not the port, that is in the way.
    run("nft", "delete", "table", "ip6" if IS_IPV6 else "ip", "firewall")
    until(lambda: not check())
