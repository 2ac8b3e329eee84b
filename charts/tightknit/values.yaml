# `schedule` hands out GPUs. `audit` only rates what another device plugin hands out.
# `dra` chooses the GPUs of ResourceClaims, and leaves the hardware to NVIDIA's DRA driver.
mode: schedule

image:
  # Build it with the Dockerfile, and push it where your nodes can pull it.
  repository: tightknit
  # The chart's version if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The name under which pods ask for GPUs.
resource: nvidia.com/gpu
# How the device plugin offers MIG instances, as NVIDIA's does: `none`, `single` or `mixed`.
# The last two give its pods SYS_ADMIN, without which they cannot see the instances.
migStrategy: none
sharing:
  # As in the configuration of NVIDIA's device plugin. It holds for every node of our plugin.
  timeSlicing:
    # Such as [{name: nvidia.com/gpu, replicas: 4}].
    resources: []
    # Adds .shared to those names.
    renameByDefault: false
    failRequestsGreaterThanOne: false
  # `packed` fills one GPU before the next. `distributed` takes the emptiest, as NVIDIA's plugin does by default.
  allocationPolicy: packed
# `default`, `hadoop`, or the text of a file of weights.
weights: default
# The labels that name a node's domains, nearest first, as in [rack=example.com/tor, zone=example.com/hall].
# `default` stands for those of Topograph, the GPU Operator, GKE and EKS, and Kubernetes' zone. [] turns them off.
domainLabels: [default]

simulated:
  # Gives every node simulated GPUs, which pods can ask for and cannot use.
  enabled: false
  # Any text that `tightknit topo` reads. If empty: eight GPUs in NVLink pairs, on two sockets.
  topology: ""

# Helm makes the credentials at the first install, and reads them back at an upgrade. Argo CD and
# `helm template` cannot read them back, so for those set both to something other than `generated`.
credentials:
  # `generated`, `cert-manager`, or `existing`: the Secrets <release>-tls and <release>-extender-client.
  certificates: generated
  # For `existing`, the text of ca.crt in <release>-tls.
  caBundle: ""
  # `generated`, or `existing`: the Secrets <release>-tokens and <release>-token-monitor, in place of service.users.
  tokens: generated

# The pods on GPU nodes.
node:
  # For a GPU node without the label tightknit/role: `device-plugin`, `agent` or `none`.
  # With mode=dra, `device-plugin` means that NVIDIA's driver hands out the node's GPUs.
  defaultRole: device-plugin
  # `nvidia` where that is not the default runtime, as under the GPU Operator.
  runtimeClassName: ""
  # Whether the GPU Operator manages the GPU nodes: true, false, or `auto` if the cluster has its ClusterPolicy kind.
  # A privileged init container then has its toolkit write a CDI specification, where it needs one. `cdi` overrides it.
  gpuOperator: auto
  # The folder on the host with the Operator's nvidia-ctk: its toolkit.installDir, and /toolkit.
  toolkitDir: /usr/local/nvidia/toolkit
  kubeletDir: /var/lib/kubelet
  # A CDI kind, such as nvidia.com/gpu, to use in place of NVIDIA_VISIBLE_DEVICES.
  cdi: ""
  # Also pass /dev/nvidia*, as the kubelet's static CPU manager needs.
  deviceNodes: false
  # The IMEX channels that every container with GPUs gets, such as [0]. NVLink between nodes needs one.
  imexChannels: []
  # Runs these pods privileged, where NVIDIA's runtime gives GPUs to no others, as on Bottlerocket.
  privileged: false
  # For the audit on nodes without that runtime: the host's folder whose lib64/ has NVML. It implies `privileged`.
  # On GKE it is /home/kubernetes/bin/nvidia.
  driverDir: ""
  priorityClassName: system-node-critical
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}

service:
  # More than one needs etcd.
  replicas: 1
  etcd:
    # etcd://host:port[,host:port][/prefix], or etcds:// for TLS. If empty, the state is on a volume.
    url: ""
    # For etcds://, a Secret with ca.crt, tls.crt and tls.key.
    tlsSecret: ""
    # For an etcd with authentication: the user, and a Secret with the key `password`.
    user: ""
    passwordSecret: ""
    # 0 leaves compaction to others, as an etcd that Kubernetes shares needs.
    compactSeconds: 300
  volume:
    size: 2Gi
    # The cluster's default if empty.
    storageClass: ""
  # Each gets a token in the Secret <release>-token-<name>, which upgrades keep.
  users:
    admin: {role: admin}
    # vision: {role: user, queues: [research]}
  # The text of a file of queues, and of one of domains.
  queues: ""
  domains: ""
  # More names for its certificate, for callers outside the cluster. They count at the first install.
  extraNames: []
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}

# The extender, the webhooks and the gangs.
controller:
  # A gang that is not wholly bound this long after its grant is deleted.
  bindSeconds: 300
  # Where the control plane calls the webhooks. 0 is 10250, which firewalls leave open for the kubelet,
  # or 7452 with hostNetwork, where the kubelet has that port.
  webhookPort: 0
  # Puts every pod with GPUs in the queue that has its namespace's name.
  queueByNamespace: false
  # With mode=dra: once the controller has been down this long, pods in no gang or queue get first fit.
  fallbackSeconds: 60
  # Has a disruption budget refuse to evict the one controller. A drain then waits until you delete its pod.
  blockEviction: false
  # The second kube-scheduler shares these three.
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 2Gi}

# A second kube-scheduler with the extender, for clusters whose own cannot be configured.
scheduler:
  enabled: false
  # What pods give as schedulerName.
  name: tightknit
  # Gives that name to every new pod with GPUs that has the default scheduler.
  takeGpuPods: true
  # Kubernetes' own image of the cluster's version if empty.
  image: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}

# For clusters whose control plane cannot reach pods. It takes ports 7450 to 7454 of the nodes.
hostNetwork: false
# Listen on IPv6 as well as IPv4. A cluster whose pods have an IPv6 address first needs it.
ipv6: false

# Adds the ResourceQuota that GKE asks for before it admits pods of the system-* priority classes.
priorityQuota: true

# The pod with one GPU that `helm test` runs.
test:
  # Its queue, if service.queues has none called `default`.
  queue: ""
  # Set it only if your workloads name this RuntimeClass too.
  runtimeClassName: ""

serviceMonitor:
  enabled: false
  labels: {}

networkPolicy:
  enabled: false
  # Who may reach the service and the audit's metrics besides the chart's own pods, as NetworkPolicy peers.
  from: []
