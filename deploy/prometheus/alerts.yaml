# The rules assume one cluster for each Prometheus job.
groups:
- name: tightknit
  rules:
  - alert: TightknitHasNoLeader
    expr: max by (job) (tightknit_leader) == 0 or absent(tightknit_leader)
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: No replica can grant or release GPUs. Running jobs go on. /readyz has the cause.
  - alert: TightknitReplicaIsNotReady
    expr: tightknit_ready == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.instance }} cannot answer. Its /readyz has the cause."
  - alert: TightknitStoreFails
    expr: increase(tightknit_store_failures_total[5m]) > 3
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.instance }} cannot write its store. Check the disk's free space, or etcd."
  - alert: TightknitCannotCompactEtcd
    expr: tightknit_etcd_compaction_failing == 1
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: "etcd's history grows until it fills the quota. The log of {{ $labels.instance }} has the cause."
  - alert: TightknitCommitsAreSlow
    expr: histogram_quantile(0.99, rate(tightknit_commit_seconds_bucket[10m])) > 0.5
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: One commit in a hundred takes over half a second.
  - alert: TightknitTurnsConnectionsAway
    expr: increase(tightknit_connections_turned_away_total[5m]) > 0
    labels: {severity: warning}
    annotations:
      summary: Raise --max-connections, and the limit on open files to twice that.
  - alert: TightknitGpusAreFaulty
    expr: max by (job) (tightknit_gpus{state="faulty"}) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "Faulty GPUs: {{ $value }}. `tightknit nodes` names them."
  - alert: TightknitNodesAreSlow
    expr: max by (job, link) (tightknit_slow_nodes) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "Nodes with a slow {{ $labels.link }} link: {{ $value }}. `tightknit nodes` names them."
  - alert: TightknitNodesFailTheirTests
    expr: max by (job) (tightknit_failed_test_nodes) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "Nodes whose last measurement failed or hung: {{ $value }}. `tightknit nodes` names them."
  - alert: TightknitNodesHaveFindings
    expr: max by (job) (tightknit_doctor_fault_nodes) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "Nodes with a fault in their links: {{ $value }}. `tightknit nodes doctor` lists them."
  - alert: TightknitGpusAreHeldBack
    expr: min_over_time(max by (job) (tightknit_gpus{state="held_back"})[30m:1m]) > 0
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: GPUs of ended jobs still have processes. `tightknit nodes` names them.
  - alert: TightknitNodesAreOut
    expr: max by (job, state) (tightknit_nodes{state=~"silent|unconfirmed"}) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "Nodes that are {{ $labels.state }} and take no jobs: {{ $value }}."
  - alert: TightknitQueueWaitsUnderItsGuarantee
    expr: tightknit_queue_waiting_gpus > 0 and tightknit_queue_held_gpus + tightknit_queue_waiting_gpus <= tightknit_queue_guaranteed_gpus
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: "`tightknit list --queue {{ $labels.queue }} --state queued` says why."
