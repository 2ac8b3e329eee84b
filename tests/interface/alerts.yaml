rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
- interval: 1m
  input_series:
  - {series: 'tightknit_leader{job="gpus", instance="a"}', values: 1x4 0x9}
  - {series: 'tightknit_leader{job="gpus", instance="b"}', values: 0x4 1x4 0x4}
  alert_rule_test:
  - {alertname: TightknitHasNoLeader, eval_time: 9m, exp_alerts: []}
  - alertname: TightknitHasNoLeader
    eval_time: 12m
    exp_alerts:
    - exp_labels: {job: gpus, severity: critical}
      exp_annotations:
        summary: No replica can grant or release GPUs. Running jobs go on. /readyz has the cause.
- interval: 1m
  input_series:
  - {series: 'tightknit_etcd_compaction_failing{job="gpus", instance="a"}', values: 1x9 0 1x39}
  alert_rule_test:
  - {alertname: TightknitCannotCompactEtcd, eval_time: 35m, exp_alerts: []}
  - alertname: TightknitCannotCompactEtcd
    eval_time: 45m
    exp_alerts:
    - exp_labels: {job: gpus, instance: a, severity: warning}
      exp_annotations:
        summary: etcd's history grows until it fills the quota. The log of a has the cause.
- interval: 1m
  input_series:
  - {series: 'tightknit_slow_nodes{job="gpus", link="network"}', values: 0x4 2x9}
  - {series: 'tightknit_slow_nodes{job="gpus", link="uplink"}', values: 0x14}
  alert_rule_test:
  - {alertname: TightknitNodesAreSlow, eval_time: 6m, exp_alerts: []}
  - alertname: TightknitNodesAreSlow
    eval_time: 12m
    exp_alerts:
    - exp_labels: {job: gpus, link: network, severity: warning}
      exp_annotations:
        summary: "Nodes with a slow network link: 2. `tightknit nodes` names them."
