"""mode=dra, on a cluster of its own, with a stand-in for NVIDIA's driver."""

import json
import re

import claims
import pytest
from claims import ATTRIBUTES, LINKS, claim_spec, claiming_pod, rival, template
from cluster import ROOT, STATE, create, get, kubectl, lab, node_without_kubelet, run, until
from dra_driver import Driver
from release import Service, check, described, helm, node_of, pods, running

LINKED = {"tightknit/require": "nvlink"}
# kube-scheduler refuses a pod with this until one with the label runs. The controller cannot know.
BESIDE_FRIEND = {
    "podAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}}
        ]
    }
}


@pytest.fixture(scope="module")
def driver(node):
    # A busy API server can refuse a kubelet the claim of a pod that was just bound, whoever made
    # the claim. By default the kubelet then waits a minute.
    with open(STATE / "kubelet.yaml", "a") as settings:
        settings.write("syncFrequency: 5s\n")
    lab("restart", "kubelet")
    driver = Driver()
    create(*claims.device_classes(), claims.gpu_slice("lab"))
    create(*[template(f"gpus-{count}", claim_spec(count)) for count in (1, 2, 3, 8)])
    (STATE / "topology.json").write_text(claims.topology("lab"))
    verb = f"install --set-file=simulated.topology={STATE}/topology.json"
    helm(verb, "mode=dra,controller.fallbackSeconds=3,controller.bindSeconds=120")
    until(lambda: Service().node().get("agent") == "reporting")
    yield driver
    driver.server.stop(0)


@pytest.fixture
def service(driver):
    """Each test leaves no pod, and that must leave nothing in the ledger and no copy."""
    service = Service()
    yield service
    kubectl("delete pods --all")
    until(lambda: not [name for name in claim_names() if name.startswith("tightknit-")])
    kubectl("delete resourceclaims --all")
    until(lambda: not service.tenants() and not service.allocations())
    assert driver.overlaps == []


def claim_names():
    return [claim["metadata"]["name"] for claim in get("resourceclaims")["items"]]


def claim_of(name, entry=0):
    """The claim that the pod's status names, once there is one."""
    statuses = until(lambda: get(f"pod {name}")["status"].get("resourceClaimStatuses"))
    return sorted(statuses, key=lambda it: it["name"])[entry]["resourceClaimName"]


def has_copy(name):
    return claim_of(name).startswith("tightknit-")


def gates(name):
    return [gate["name"] for gate in get(f"pod {name}")["spec"].get("schedulingGates", [])]


def gpus_inside(name):
    running(name)
    found = re.findall(r"^GPU_(\d)=", kubectl(f"exec {name} -- env"), re.MULTILINE)
    return sorted(map(int, found))


def link_inside(name):
    first, second = gpus_inside(name)
    return LINKS[first][second]


def gang(name, size, *templates, **more):
    labels = {"tightknit/gang": name, "tightknit/gang-size": str(size)}
    return [
        claiming_pod(f"{name}-{rank}", *templates, labels=labels, **more) for rank in range(size)
    ]


def test_a_claim_for_two_gets_an_nvlink_pair_where_first_fit_crosses_sockets(service, driver):
    create(*rival("alone", claim_spec(2)))
    assert link_inside("alone") == "SYS"
    kubectl("delete pod alone")

    create(claiming_pod("ours", "gpus-2"))
    assert link_inside("ours") == "NV4"
    gpus = gpus_inside("ours")
    copy = get(f"resourceclaim {claim_of('ours')}")
    pinned = copy["metadata"]["annotations"]["tightknit/uuids"].split(",")
    assert pinned == [claims.uuid("lab", gpu) for gpu in gpus]
    assert driver.prepared["ours"] == gpus

    until(lambda: service.tenants() == {"default/ours": gpus})
    described("ours", "1.0 × ideal")
    until(lambda: sorted(claim_names()) == ["alone", claim_of("ours")])
    audit = kubectl("-n gpu exec daemonset/tightknit-dra -- tightknit audit --format json")
    (finding,) = json.loads(audit)["items"]
    assert (finding["gpus"], finding["cost"]) == (gpus, finding["ideal_cost"])


def test_selectors_hold_and_what_we_cannot_judge_or_place_gets_first_fit(service):
    selected = claim_spec(
        2,
        "device.attributes['resource.kubernetes.io'].numaNode == 1",
        f"device.capacity['{claims.DRIVER}'].memory.compareTo(quantity('40Gi')) > 0",
        f"{ATTRIBUTES}.cudaComputeCapability.isGreaterThan(semver('8.0.0'))",
    )
    unknown = claim_spec(1, f"!isURL({ATTRIBUTES}.productName)")
    create(template("selected", selected), template("unknown", unknown))
    create(claiming_pod("selected", "selected"))
    assert gpus_inside("selected") in ([4, 5], [6, 7])
    create(
        claiming_pod("refused", "gpus-1", affinity=BESIDE_FRIEND),
        claiming_pod("unknown", "unknown"),
        claiming_pod("large", "gpus-8"),
    )
    described("unknown", "because we cannot evaluate a selector")
    assert len(gpus_inside("unknown")) == 1
    assert not has_copy("unknown")

    described("large", "0 of 1 nodes fit a claim for 8: 1 with too few free GPUs")
    until(lambda: get("pod large")["status"]["conditions"][0]["reason"] == "Unschedulable")
    assert gates("large") == ["tightknit/claims"]

    described("refused", "because kube-scheduler refused the nodes that we chose")
    assert not has_copy("refused")
    kubectl("label pod selected a=b")
    running("refused")


def test_a_quota_that_has_no_room_for_the_copy_gives_first_fit(service):
    kubectl(f"create quota gpus --hard={claims.DRIVER}.deviceclass.resource.k8s.io/devices=2")
    until(lambda: get("quota gpus")["status"].get("used"))
    create(claiming_pod("limited", "gpus-2"))
    described("limited", "because a copy of the claim was refused")
    running("limited")
    kubectl("delete quota gpus")


def test_we_choose_again_when_a_rival_takes_a_chosen_gpu(service):
    create(claiming_pod("ours", "gpus-2", annotations=LINKED, affinity=BESIDE_FRIEND))
    until(lambda: not gates("ours"))
    first_copy = get(f"resourceclaim {claim_of('ours')}")["metadata"]
    taken = first_copy["annotations"]["tightknit/uuids"].split(",")[0]
    create(*rival("rival", claim_spec(1, f"{ATTRIBUTES}.uuid == '{taken}'"), labels={"a": "b"}))
    assert link_inside("ours") == "NV4"
    assert [claims.uuid("lab", gpu) for gpu in gpus_inside("rival")] == [taken]
    assert claim_of("ours") != first_copy["name"]
    described("ours", "choosing again")


def test_a_burst_with_rivals_never_gives_a_gpu_twice(service, driver):
    burst = []
    for number in range(5):
        burst.append(claiming_pod(f"one-{number}", "gpus-1"))
        burst.append(claiming_pod(f"two-{number}", "gpus-2", annotations=LINKED))
        burst.extend(rival(f"rival-{number}", claim_spec(1 + number % 2)))
    made = [it for it in burst if it["kind"] == "Pod"]
    for pod in made:
        pod["spec"]["containers"][0]["command"] = ["sleep", "1"]
    create(*burst)
    until(lambda: {it["status"]["phase"] for it in pods().values()} == {"Succeeded"}, 240)
    assert {pod["metadata"]["name"] for pod in made} <= set(driver.prepared)
    assert driver.overlaps == []
    for number in range(5):
        first, second = driver.prepared[f"two-{number}"]
        assert LINKS[first][second] == "NV4"
        assert driver.claim_names[f"one-{number}"].startswith("tightknit-")


def test_two_gangs_that_cannot_both_fit_run_in_turn_until_one_is_preempted(service):
    # A monitor has all GPUs, and must stand in nobody's way.
    kubectl("label namespace default resource.kubernetes.io/admin-access=true")
    create(template("monitor", claim_spec(None, allocationMode="All", adminAccess=True)))
    create(claiming_pod("monitor", "monitor"))
    assert len(gpus_inside("monitor")) == 8

    create(*gang("first", 2, "gpus-3"))
    held = [gpus_inside("first-0"), gpus_inside("first-1")]
    assert len({*held[0], *held[1]}) == 6
    assert [container["gpus"] for container in service.allocations()[0]["containers"]] == held
    assert kubectl("exec first-1 -- sh -c", "echo $WORLD_SIZE $PET_NODE_RANK") == "6 1\n"

    # One of these pods would fit, and must not start alone.
    create(*gang("second", 2, "gpus-2"))
    described("second-0", "is number 1 in line")
    assert all("tightknit/gang" in gates(f"second-{rank}") for rank in range(2))
    kubectl("delete pods -l tightknit/gang=first --wait=false")
    assert [link_inside("second-0"), link_inside("second-1")] == ["NV4", "NV4"]

    create(claiming_pod("urgent", "gpus-8", annotations={"tightknit/queue": "urgent"}))
    running("urgent")
    until(lambda: sorted(pods()) == ["monitor", "urgent"])


def test_a_queue_holds_claims_to_its_maximum(service):
    small = {"tightknit/queue": "small"}
    create(claiming_pod("first", "gpus-2", annotations=small))
    assert link_inside("first") == "NV4"
    create(template("all", claim_spec(None, allocationMode="All")))
    create(claiming_pod("second", "gpus-1", annotations=small))
    create(claiming_pod("uncounted", "all", annotations=small))
    described("second", "is number 1 in line, in queue small")
    described("uncounted", "cannot be counted for its gang or queue")
    kubectl("delete pod first --wait=false")
    running("second")
    assert has_copy("second")
    assert "tightknit/queue" in gates("uncounted")


def test_a_gang_with_a_compute_domain_stays_in_one_nvlink_clique(service):
    cliques = {}

    def add_node(name, clique):
        cliques[name] = clique
        node = node_without_kubelet(name)
        node["metadata"]["labels"]["nvidia.com/gpu.clique"] = clique
        channel = claims.resource_slice(name, claims.CHANNEL_DRIVER, [{"name": "channel-0"}])
        create(node, claims.gpu_slice(name), channel)
        assert service.call("PUT", f"nodes/{name}", claims.topology(name))[0] == 201

    def after_reports(condition):
        for name in cliques:
            service.call("PUT", f"nodes/{name}/report", {"instance": "test", "owner": "kubelet"})
        return condition()

    add_node("a1", "cluster.1")
    add_node("b1", "cluster.2")
    until(lambda: after_reports(lambda: all(service.node(name)["labels"] for name in cliques)))
    create(template("channel", claim_spec(1, deviceClassName=claims.CHANNEL_CLASS)))
    create(*gang("imex", 2, "channel", "gpus-2", nodeSelector={"kind": "made"}))
    described("imex-0", "NVLink domain")
    assert "tightknit/gang" in gates("imex-0")

    add_node("b2", "cluster.2")
    until(lambda: after_reports(lambda: not gates("imex-0")))
    assert {node_of("imex-0"), node_of("imex-1")} == {"b1", "b2"}
    assert claim_of("imex-0", 0).startswith("imex-0-channel-")
    assert claim_of("imex-0", 1).startswith("tightknit-")
    kubectl("delete pods --all --force")
    for name in cliques:
        service.remove_node(name)


def test_helm_test_and_the_example_claim_their_gpus(service, driver):
    example = (ROOT / "examples/claim.yaml").read_text()
    example = example.replace("busybox", "localhost/busybox:lab\n      imagePullPolicy: Never")
    kubectl("create -f -", stdin=example + "  hostNetwork: true\n")
    assert run("helm", "test", "tightknit", "-n", "gpu").count("Succeeded") == 2
    assert [it for it in check("-n", "gpu").values() if it["severity"] == "fault"] == []
    until(lambda: get("pod pair")["status"]["phase"] == "Succeeded")
    assert driver.claim_names["pair"].startswith("tightknit-")


def test_while_the_controller_is_down_pods_get_first_fit(service):
    create(claiming_pod("holder", "gpus-8"))
    running("holder")
    create(claiming_pod("gated", "gpus-2"), *gang("part", 2, "gpus-1")[:1])
    described("gated", "too few free GPUs")

    kubectl("-n gpu scale --replicas=0 deployment/tightknit-controller")
    until(lambda: not gates("gated"))
    create(claiming_pod("new", "gpus-2"))
    assert gates("new") == []
    assert "tightknit/gang" in gates("part-0")
    kubectl("delete pod holder --wait=false")
    assert [link_inside("gated"), link_inside("new")] == ["SYS", "SYS"]
    kubectl("-n gpu scale --replicas=1 deployment/tightknit-controller")
    kubectl("-n gpu rollout status --timeout=120s deployment/tightknit-controller")
    create(gang("part", 2, "gpus-1")[1])
    running("part-0")
    assert has_copy("part-0")


def test_an_uninstall_leaves_no_pod_gated_or_pinned(driver):
    create(claiming_pod("pinned", "gpus-2", annotations=LINKED, affinity=BESIDE_FRIEND))
    until(lambda: not gates("pinned"))
    assert has_copy("pinned")
    never = {"tightknit/queue": "small"}
    create(
        claiming_pod("plain", "gpus-3", annotations=LINKED),
        claiming_pod("queued", "gpus-3", annotations=never),
        *gang("part", 2, "gpus-8")[:1],
    )
    described("plain", "no free set that meets tightknit/require")
    assert all(gates(name) for name in ["plain", "queued", "part-0"])

    run("helm", "uninstall", "tightknit", "-n", "gpu", "--wait")
    assert not any(gates(name) or has_copy(name) for name in pods())
    kubectl("delete pod part-0")
    kubectl("label pod plain a=b")
    assert sum(len(gpus_inside(name)) for name in ["pinned", "plain", "queued"]) == 8
