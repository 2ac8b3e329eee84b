//! Each case spoils a sound cluster in one way.

use k8s_openapi::api::core::v1::Taint;
use serde_json::{Value, json};

use super::problems;
use crate::check::cluster::{Cluster, Install, Node, Operator, Release, Storage, Workload};
use crate::check::values::{Values, parse_assignments};
use crate::check::{Problem, Severity};

const GKE: &str = "v1.33.4-gke.1415000";

fn sound_cluster() -> Cluster {
    let labels = [("nvidia.com/gpu.present".into(), "true".into())].into();
    let classes = vec!["fast".into()];
    Cluster {
        release: Release { namespace: "gpu".into(), name: "tightknit".into() },
        version: "v1.30.0".into(),
        nodes: Some(vec![Node { name: "a".into(), labels, ..Node::default() }]),
        runtime_classes: Some(Vec::new()),
        storage: Some(Storage { classes, has_default_class: true, ..Storage::default() }),
        has_operator_kind: Some(false),
        has_cert_manager: Some(false),
        has_argo_cd: Some(false),
        ..Cluster::default()
    }
}

fn node(cluster: &mut Cluster) -> &mut Node {
    &mut cluster.nodes.as_mut().unwrap()[0]
}

fn label(cluster: &mut Cluster, name: &str) {
    node(cluster).labels.insert(name.into(), "true".into());
}

fn taint(cluster: &mut Cluster, key: &str) {
    let taint = Taint { key: key.into(), effect: "NoSchedule".into(), ..Taint::default() };
    node(cluster).taints.push(taint);
}

/// Adds an Operator whose device plugin is off, unless `spec` says otherwise.
fn operator(cluster: &mut Cluster, mut spec: Value) {
    if spec["devicePlugin"].is_null() {
        spec["devicePlugin"] = json!({"enabled": false});
    }
    let operator = Operator::from_policy(&json!({"spec": spec}));
    if !operator.uses_nri {
        cluster.runtime_classes = Some(vec![operator.runtime_class.clone()]);
    }
    cluster.operator = Some(operator);
    cluster.has_operator_kind = Some(true);
}

fn install(cluster: &mut Cluster) -> &mut Install {
    let install = Install { values: Some(json!({})), is_by_helm: true, ..Install::default() };
    cluster.install.insert(install)
}

fn found(cluster: &Cluster, assignments: &str) -> Vec<Problem> {
    let layers = parse_assignments(&format!("image.repository=example.com/ours,{assignments}"));
    problems(cluster, &Values::merged(&layers.unwrap()).unwrap())
}

/// How the cluster is spoilt, the values, the problems' names, and the values that mend them.
type Case = (fn(&mut Cluster), &'static str, &'static str, &'static str);

fn check(cases: &[Case]) {
    for (number, &(spoil, values, names, fix)) in cases.iter().enumerate() {
        let mut cluster = sound_cluster();
        spoil(&mut cluster);
        let problems = found(&cluster, values);
        let found_names: Vec<&str> = problems.iter().map(|problem| problem.name).collect();
        let found_fix: Vec<&str> = problems.iter().flat_map(|it| &it.set).map(|it| &**it).collect();
        assert_eq!(found_names.join(" "), names, "case {number}: {problems:?}");
        assert_eq!(found_fix.join(","), fix, "case {number}");
        if !fix.is_empty() {
            let left = found(&cluster, format!("{values},{fix}").trim_start_matches(','));
            assert!(left.is_empty(), "case {number} is not mended: {left:?}");
        }
    }
}

#[test]
fn the_control_plane_is_judged() {
    check(&[
        (|_| (), "", "", ""),
        (|it| it.version = "v1.29.9+k3s1".into(), "", "version", ""),
        (|it| it.version = "v1.33.4".into(), "mode=dra", "version", ""),
        (|_| (), "image.repository=tightknit", "image", ""),
        (|it| it.is_ipv6 = true, "", "ipv6", "ipv6=true"),
        (|it| it.pod_security_refusal = Some("no".into()), "", "pod-security", ""),
        (|it| it.version = GKE.into(), "", "scheduler", "scheduler.enabled=true"),
        (|it| it.version = "v1.33.1-eks-a1b2".into(), "mode=audit", "", ""),
        (
            |it| it.version = GKE.into(),
            "priorityQuota=false,hostNetwork=true,scheduler.enabled=true",
            "priority-quota webhook-port",
            "priorityQuota=true,hostNetwork=false",
        ),
        (
            |_| (),
            "hostNetwork=true,controller.webhookPort=10250",
            "webhook-port",
            "controller.webhookPort=0",
        ),
    ]);
}

#[test]
fn storage_and_credentials_are_judged() {
    fn without_storage(cluster: &mut Cluster) -> &mut Storage {
        cluster.storage.insert(Storage::default())
    }
    const FAST: &str = "service.volume.storageClass=fast";
    check(&[
        (|it| without_storage(it).classes.push("fast".into()), "", "storage", FAST),
        (|_| (), "service.volume.storageClass=fats", "storage", FAST),
        (|it| without_storage(it).classes_of_free_volumes.push(String::new()), "", "", ""),
        (|it| without_storage(it).classes.clear(), "service.etcd.url=etcd://a", "", ""),
        (|it| it.missing_secrets.push("login".into()), "", "secrets", ""),
        (
            |_| (),
            "credentials.certificates=cert-manager",
            "cert-manager",
            "credentials.certificates=generated",
        ),
        (
            |it| it.has_argo_cd = Some(true),
            "",
            "generated-credentials",
            "credentials.tokens=existing,credentials.certificates=existing",
        ),
        (
            |it| {
                install(it).is_by_helm = false;
                it.has_cert_manager = Some(true);
            },
            "credentials.tokens=existing",
            "generated-credentials",
            "credentials.certificates=cert-manager",
        ),
    ]);
}

#[test]
fn the_gpu_operator_is_judged() {
    const RUNTIME: &str = "node.runtimeClassName=nvidia";
    fn with_nri(cluster: &mut Cluster, namespaces: &str) {
        let env = json!([{"name": Operator::NRI_NAMESPACES, "value": namespaces}]);
        operator(cluster, json!({"cdi": {"nriPluginEnabled": true}, "toolkit": {"env": env}}));
    }
    check(&[
        (|it| operator(it, json!({})), "", "runtime-class", RUNTIME),
        (|it| operator(it, json!({})), "simulated.enabled=true", "", ""),
        (|it| operator(it, json!({"cdi": {"enabled": false}})), "", "", ""),
        (|it| operator(it, json!({"devicePlugin": {}})), RUNTIME, "other-device-plugin", ""),
        (|it| with_nri(it, "a, gpu"), RUNTIME, "runtime-class", "node.runtimeClassName="),
        (|it| with_nri(it, "gpus"), "", "nri-namespace", ""),
        (|it| with_nri(it, "gpu"), "node.gpuOperator=false", "cdi", "node.gpuOperator=true"),
        (|it| with_nri(it, "gpu"), "node.cdi=nvidia.com/gpu", "cdi", "node.cdi="),
        (|it| it.has_operator_kind = Some(true), "", "no-gpu-operator", "node.gpuOperator=false"),
        (|it| it.runtime_classes = Some(vec!["nvidia".into()]), "", "runtime-class", RUNTIME),
        (
            |it| {
                let toolkit = json!({"installDir": "/opt/nvidia/"});
                operator(it, json!({"toolkit": toolkit, "hostPaths": {"kubeletRootDir": "/k"}}));
            },
            RUNTIME,
            "toolkit-dir kubelet-dir",
            "node.toolkitDir=/opt/nvidia/toolkit,node.kubeletDir=/k",
        ),
    ]);
}

#[test]
fn the_nodes_are_judged() {
    const GKE_GPU: &str = "cloud.google.com/gke-accelerator";
    check(&[
        (|_| (), "node.nodeSelector.pool=other", "no-gpu-nodes", ""),
        (|it| node(it).labels.clear(), "simulated.enabled=true", "", ""),
        (
            |it| *node(it) = Node { offers_gpus: true, ..Node::default() },
            "",
            "no-gpu-nodes unlabelled-nodes",
            "",
        ),
        (|it| node(it).offers_gpus = true, "", "other-device-plugin", ""),
        (|it| node(it).offers_gpus = true, "mode=audit", "", ""),
        (|it| taint(it, "dedicated"), "", "taints", ""),
        (|it| taint(it, "nvidia.com/gpu"), "", "", ""),
        (|it| taint(it, "node.kubernetes.io/unschedulable"), "", "", ""),
        (|it| label(it, GKE_GPU), "", "gke", ""),
        (
            |it| label(it, GKE_GPU),
            "mode=audit",
            "gke",
            "node.driverDir=/home/kubernetes/bin/nvidia",
        ),
        (|it| label(it, "nvidia.com/gpu.clique"), "", "imex", "node.imexChannels={0}"),
        (
            |it| node(it).os_image = "Bottlerocket OS 1.42.0 (aws-k8s-1.33-nvidia)".into(),
            "",
            "bottlerocket",
            "node.privileged=true,node.cdi=nvidia.com/gpu",
        ),
    ]);
}

#[test]
fn a_workload_that_lacks_pods_is_a_fault_with_its_cause() {
    let workload = |component: &str, ready, wanted, cause: Option<&str>| Workload {
        name: component.into(),
        component: component.into(),
        ready,
        wanted,
        cause: cause.map(String::from),
    };
    let mut cluster = sound_cluster();
    install(&mut cluster).workloads = vec![
        workload("agent", 0, 0, None),
        workload("service", 1, 1, Some("an old warning")),
        workload("controller", 0, 0, None),
        workload("device-plugin", 1, 2, Some("ImagePullBackOff: denied")),
    ];
    let [stopped, unpulled] = &found(&cluster, "")[..] else { panic!("not two problems") };
    assert_eq!(stopped.summary, "controller has 0 of 1 pods ready.");
    assert_eq!(unpulled.severity, Severity::Fault);
    assert_eq!(unpulled.summary, "device-plugin has 1 of 2 pods ready. ImagePullBackOff: denied");
    assert!(unpulled.advice.as_ref().unwrap().contains("image.repository"));
}

#[test]
fn what_could_not_be_read_is_not_judged() {
    let problems = found(&Cluster::default(), "credentials.certificates=cert-manager");
    assert!(problems.is_empty(), "{problems:?}");
}
