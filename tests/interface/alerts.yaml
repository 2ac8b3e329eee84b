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
