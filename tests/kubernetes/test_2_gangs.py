"""Gangs and queues."""

import json

import yaml
from cluster import ROOT, create, get, kubectl, pod, until
from conflicts import conflict_on_the_next_secret
from release import IMAGE, described, node_of, pods, running


def gang(name, size, gpus, annotations=None, **spec):
    labels = {"tightknit/gang": name, "tightknit/gang-size": str(size)}
    return [pod(f"{name}-{index}", gpus, labels, annotations, **spec) for index in range(size)]


def example_job(name):
    """The manual's Job, whose pods stay until they are told to go."""
    text = (ROOT / "examples/gang.yaml").read_text().replace("tightknit:0.1.0", IMAGE)
    job = yaml.safe_load(text.replace(": allreduce", f": {name}"))
    job["spec"]["template"]["spec"]["containers"][0]["command"][-1] += (
        "until [ -e /go ]; do sleep 0.2; done"
    )
    return job


def is_gated(item):
    return bool(item["spec"].get("schedulingGates"))


def verified_ranks(name):
    lines = kubectl(f"logs -l job-name={name} --tail=-1", check=False).splitlines()
    reports = [json.loads(line) for line in lines if line.startswith("{")]
    return sorted(report["rank"] for report in reports if report["verified"])


def test_two_gangs_that_do_not_both_fit_run_one_after_the_other(service):
    create(example_job("first"))
    until(lambda: verified_ranks("first") == list(range(6)))
    create(example_job("second"))
    waiting = until(lambda: len(found := pods("-l job-name=second")) == 3 and found)
    described(min(waiting), "number 1 in line, in queue default: ")
    listed = kubectl("-n gpu exec deployment/tightknit-controller -- tightknit list")
    assert f"default/{min(waiting)} and 2 more" in listed
    assert all(map(is_gated, pods("-l job-name=second").values()))
    for name in ["first", "second"]:
        until(lambda name=name: verified_ranks(name) == list(range(6)))
        for member in pods(f"-l job-name={name}"):
            kubectl(f"exec {member} -- touch /go", check=False)
        kubectl(f"wait --for=condition=complete --timeout=120s job/{name}")
    until(lambda: not service.allocations())


def test_a_gang_waits_for_all_its_pods_and_ends_with_any(service):
    first, second = gang("pair", 2, 2)
    create(first)
    described("pair-0", "gang pair has 1 of its 2 pods")
    create(second)
    running("pair-1")
    variables = dict(line.split("=", 1) for line in kubectl("exec pair-1 -- env").splitlines())
    torchrun = [
        variables[f"PET_{name}"]
        for name in ["NNODES", "NODE_RANK", "NPROC_PER_NODE", "MASTER_ADDR"]
    ]
    assert torchrun == ["2", "1", "2", get("pod pair-0")["status"]["hostIP"]]
    kubectl("delete pod pair-0")
    until(lambda: not pods() and not service.allocations())


def test_a_bad_label_is_refused_at_once(service):
    bad = pod("bad", 1, {"tightknit/gang": "g", "tightknit/gang-size": "many"})
    assert 'tightknit/gang-size is "many"' in kubectl(
        "create -f -", stdin=json.dumps(bad), check=False
    )


def test_a_gang_gets_only_nodes_that_kubernetes_would_give_it(service):
    service.add_node("tainted", "NV12")
    kubectl("taint node tainted reserved=yes:NoSchedule")
    create(*gang("picky", 2, 1, nodeSelector={"zone": "west"}))
    described("picky-0", "selectors")
    kubectl("label nodes --all zone=west")
    assert [node_of("picky-0"), node_of("picky-1")] == ["lab", "lab"]
    service.remove_node("tainted")


def test_domains_follow_the_labels_and_a_gang_spans_zones_only_if_it_may(service):
    service.add_node("far", "NV12")
    kubectl("label node far topology.kubernetes.io/zone=east fabric.topograph.run/tier-0=leaf")
    until(lambda: service.node("far")["domains"] == ["leaf", "east"])
    create(*gang("near", 2, 8, hostNetwork=False))
    described("near-0", "0 of 2 zones hold")
    kubectl("delete pods --all")
    create(*gang("apart", 2, 8, {"tightknit/span-zones": "true"}, hostNetwork=False))
    assert {node_of("apart-0"), node_of("apart-1")} == {"lab", "far"}
    kubectl("label node far topology.kubernetes.io/zone-")
    until(lambda: service.node("far")["domains"] == ["leaf"])
    kubectl("delete pods --all --force")
    service.remove_node("far")


def test_a_lost_node_ends_its_gang(service):
    service.add_node("doomed", "NV12")
    create(*gang("wide", 2, 8, hostNetwork=False))
    homes = {node_of(name): name for name in ["wide-0", "wide-1"]}
    assert set(homes) == {"lab", "doomed"}
    (leader,) = [
        it
        for it in get("services")["items"]
        if it["metadata"]["name"].startswith("tightknit-gang-")
    ]
    assert leader["spec"]["selector"].items() <= get("pod wide-0")["metadata"]["labels"].items()
    kubectl("delete node doomed")
    until(lambda: "lost its node" in kubectl("get events") and not service.allocations())
    assert homes["lab"] not in pods() or pods()[homes["lab"]]["metadata"]["deletionTimestamp"]
    service.remove_node("doomed")


def test_a_gang_that_is_not_wholly_bound_in_time_is_deleted(service):
    members = gang("stuck", 2, 1)
    members[1]["spec"]["volumes"] = [
        {"name": "data", "persistentVolumeClaim": {"claimName": "none"}}
    ]
    create(*members)
    node_of("stuck-0")
    until(lambda: not pods() and not service.allocations())
    assert "not all its pods were bound in time" in kubectl("get events")


def test_a_guarantee_preempts_a_gang_whole(service):
    create(*gang("borrower", 2, 4))
    running("borrower-1")
    create(*gang("owner", 2, 3, {"tightknit/queue": "urgent"}))
    running("owner-0")
    running("owner-1")
    until(lambda: set(pods()) == {"owner-0", "owner-1"})
    (allocation,) = service.allocations()
    service.call("DELETE", f"allocations/{allocation['id']}")
    until(lambda: not pods())


def test_a_gang_says_that_other_pods_have_its_gpus(service):
    create(pod("plain", 6))
    running("plain")
    create(*gang("patient", 2, 2))
    described("patient-0", "pods in no queue, which pass a reservation, have 6 GPUs there")
    kubectl("delete pod plain")
    running("patient-1")


def test_a_single_pod_keeps_to_its_queue(service):
    create(pod("early", 2, None, {"tightknit/queue": "small"}))
    running("early")
    create(
        pod("late", 1, None, {"tightknit/queue": "small"}),
        pod("lost", 1, None, {"tightknit/queue": "nowhere"}),
    )
    described("late", "in line, in queue small")
    until(lambda: "nowhere" in kubectl("get events --field-selector reason=Refused"))
    assert "nodeName" not in get("pod late")["spec"]
    kubectl("delete pod early")
    running("late")


def job_of_sleepers(name, size, script="until [ -e /go ]; do sleep 1; done", **spec):
    """The manual's Job, with one GPU for each pod."""
    job = example_job(name)
    job["spec"] |= {"completions": size, "parallelism": size} | spec
    template = job["spec"]["template"]
    template["metadata"]["labels"]["tightknit/gang-size"] = str(size)
    template["spec"] = pod(name, 1)["spec"]
    template["spec"]["containers"][0]["command"] = ["sh", "-c", script]
    return job


def running_pods(job, count):
    def names():
        found = pods(f"-l job-name={job} --field-selector status.phase=Running")
        alive = [name for name, it in found.items() if "deletionTimestamp" not in it["metadata"]]
        return len(alive) == count and sorted(alive)

    return until(names, seconds=180)


def finish(job, members):
    for member in members:
        kubectl(f"exec {member} -- touch /go", check=False)
    kubectl(f"wait --for=condition=complete --timeout=120s job/{job}")


def test_a_job_of_eight_pods_is_preempted_three_times_and_completes(service):
    create(job_of_sleepers("patient", 8, backoffLimit=0, backoffLimitPerIndex=0))
    seen = set()
    for _ in range(3):
        seen.update(running_pods("patient", 8))
        create(*gang("owner", 1, 8, {"tightknit/queue": "urgent"}))
        running("owner-0")
        kubectl("delete pod owner-0")
    last = running_pods("patient", 8)
    assert len(seen | set(last)) == 32
    finish("patient", last)
    assert "failed" not in get("job patient")["status"]


def test_a_priority_class_evicts_only_pods_outside_the_queues(service):
    kubectl("create priorityclass high --value=1000")
    create(*gang("settled", 2, 4))
    running("settled-0")
    running("settled-1")
    create(pod("pushy", 4, priorityClassName="high"))
    described("pushy", "FailedScheduling")
    assert "nominatedNodeName" not in get("pod pushy")["status"]
    assert not any("deletionTimestamp" in it["metadata"] for it in pods().values())
    kubectl("delete pods --all")

    create(pod("meek", 8))
    running("meek")
    create(pod("pushy", 4, priorityClassName="high"))
    running("pushy")
    assert set(pods()) == {"pushy"}


def variable(member, name):
    running(member)
    return kubectl(f"exec {member} -- sh -c", f"echo ${name}").strip()


def with_gpus_in_a_sidecar(item):
    (main,) = item["spec"]["containers"]
    item["spec"]["initContainers"] = [main | {"name": "sidecar", "restartPolicy": "Always"}]
    del main["resources"]
    return item


def test_a_sidecar_with_the_gpus_gets_the_variables(service):
    create(*map(with_gpus_in_a_sidecar, gang("aside", 2, 1)))
    running("aside-1")
    assert "RANK=1" in kubectl("exec aside-1 -c sidecar -- env").splitlines()


def test_a_gang_stays_gated_until_its_variables_are_stored(service):
    with conflict_on_the_next_secret() as message:
        create(*gang("counted", 2, 1))
        described("counted-0", message)
    assert [variable(f"counted-{index}", "RANK") for index in range(2)] == ["0", "1"]


def test_a_backlog_keeps_to_its_queue_while_the_controller_is_down(service):
    small = {"tightknit/queue": "small"}
    create(pod("early", 2, None, small))
    running("early")
    backlog = ["late-0", "late-1", "late-2"]
    create(*[pod(name, 2, None, small) for name in backlog])
    described("late-2", "in line, in queue small")

    kubectl("-n gpu scale --replicas=0 deployment/tightknit-controller")
    kubectl(
        "-n gpu wait --for=delete --timeout=120s pods -l app.kubernetes.io/component=controller"
    )
    # A change makes kube-scheduler try a pod again. The later pod shows that it has had its turn.
    kubectl("label pods --all changed=yes")
    create(pod("passer-by", 1))
    running("passer-by")
    assert not any("nodeName" in pods()[name]["spec"] for name in backlog)

    kubectl("-n gpu scale --replicas=1 deployment/tightknit-controller")
    kubectl("-n gpu rollout status --timeout=120s deployment/tightknit-controller")
    kubectl("delete pod early")
    running("late-0")
    assert [is_gated(pods()[name]) for name in backlog] == [False, True, True]


def test_a_pod_that_leaves_its_queue_loses_its_gate(service):
    create(pod("strayed", 1, None, {"tightknit/queue": "nowhere"}))
    assert is_gated(get("pod strayed"))
    kubectl("annotate pod strayed tightknit/queue-")
    running("strayed")


def stateful_set(name, first, count, labels, policy="Parallel"):
    labels = {"set": name, "tightknit/gang": "served", "tightknit/gang-size": "2"} | labels
    spec = pod(name, 4, restartPolicy="Always")["spec"]
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": name},
        "spec": {
            "replicas": count,
            "ordinals": {"start": first},
            "podManagementPolicy": policy,
            "selector": {"matchLabels": {"set": name}},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    }


def test_two_leader_worker_groups_with_room_for_one_run_one_whole_group(service):
    """As in a LeaderWorkerSet, all leaders come first, and have their group's index as ordinal."""

    def labels(group, worker):
        prefix = "leaderworkerset.sigs.k8s.io"
        return {f"{prefix}/group-key": f"key-{group}", f"{prefix}/worker-index": str(worker)}

    create(*[stateful_set(f"leader{it}", it, 1, labels(it, 0)) for it in (2, 3)])
    until(lambda: len(pods()) == 2)
    for leader in ["leader2-2", "leader3-3"]:
        described(leader, "has 1 of its 2 pods; a LeaderWorkerSet creates the workers")
    create(stateful_set("worker3", 1, 1, labels(3, 1)))
    until(lambda: len(pods()) == 3)
    assert [variable(name, "PET_NODE_RANK") for name in ["leader3-3", "worker3-1"]] == ["0", "1"]
    create(stateful_set("worker2", 1, 1, labels(2, 1)))
    described("leader2-2", "number 1 in line")
    assert {name for name, it in pods().items() if is_gated(it)} == {"leader2-2", "worker2-1"}


def test_a_controller_that_waits_for_a_gated_pod_is_named(service):
    create(stateful_set("ordered", 0, 2, {}, policy="OrderedReady"))
    create(job_of_sleepers("narrow", 3, parallelism=2))
    for advice in ["podManagementPolicy: Parallel", "its Job runs 2 at a time"]:
        until(lambda advice=advice: advice in kubectl("get events"))


def test_the_rest_of_a_job_comes_back_after_one_pod_has_succeeded(service):
    create(job_of_sleepers("uneven", 3))
    first, second, _ = running_pods("uneven", 3)
    kubectl(f"exec {first} -- touch /go", check=False)
    until(lambda: get("job uneven")["status"].get("succeeded"))
    before = running_pods("uneven", 2)
    kubectl(f"delete pod {second}")
    until(lambda: not set(before) & set(pods()))
    rest = running_pods("uneven", 2)
    assert variable(rest[0], "WORLD_SIZE") == "2"
    finish("uneven", rest)


def pods_that_an_autoscaler_sees():
    """The rule that the cluster autoscaler and Karpenter share."""
    wanted = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return {
        name
        for name, it in pods().items()
        if "nodeName" not in it["spec"]
        and any(wanted.items() <= entry.items() for entry in it["status"].get("conditions", []))
    }


def test_an_autoscaler_sees_pods_that_need_nodes_and_none_that_need_quota(service):
    small = {"tightknit/queue": "small"}
    create(pod("early", 2, None, small))
    running("early")
    create(pod("late", 1, None, small), gang("half", 2, 8)[0])
    described("late", "in line, in queue small")
    create(*gang("large", 2, 6))
    until(lambda: pods_that_an_autoscaler_sees() == {"large-0", "large-1"})
    assert is_gated(get("pod large-0"))

    kubectl("delete pod large-1")
    until(lambda: not pods_that_an_autoscaler_sees())
    create(gang("large", 2, 6)[1])
    until(lambda: pods_that_an_autoscaler_sees() == {"large-0", "large-1"})
    service.add_node("bought", "NV12")
    assert {node_of("large-0"), node_of("large-1")} == {"lab", "bought"}
    assert not pods_that_an_autoscaler_sees()
    kubectl("delete pods --all --force")
    service.remove_node("bought")


def test_a_cluster_that_is_smaller_than_a_queues_maximum_grows_only_to_that(service):
    create(pod("first", 8, None, {"tightknit/queue": "roomy"}))
    running("first")
    for name in ["second", "third"]:
        create(pod(name, 8, None, {"tightknit/queue": "roomy"}))
        described(name, "in line, in queue roomy")
    # This pod comes last, so the others have been judged by the time that it is.
    create(*gang("unlimited", 1, 8))
    until(lambda: "unlimited-0" in pods_that_an_autoscaler_sees())
    assert pods_that_an_autoscaler_sees() == {"second", "unlimited-0"}
