# Three pods of two GPUs each, which start together or not at all, and verify an allreduce.
apiVersion: batch/v1
kind: Job
metadata:
  name: allreduce
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # Pods that are preempted, or deleted with a failed one, do not count as failures.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  # With a limit for each index, the gang is back after 10 s. Without, that doubles for each pod.
  backoffLimitPerIndex: 3
  maxFailedIndexes: 0
  template:
    metadata:
      labels:
        tightknit/gang: allreduce
        tightknit/gang-size: "3"
    spec:
      restartPolicy: Never
      # For NVLink between pods of one host: one network, one /dev/shm, one host id, and sight of each
      # other's GPUs, which this cannot give. With one pod for each host, drop all that is marked.
      hostNetwork: true # NVLink
      hostIPC: true # NVLink
      containers:
        - name: ranks
          image: tightknit:0.1.0 # the one that you pushed
          command:
            - sh
            - -ec
            - |
              LOCAL_RANK=0 tightknit rank & first=$!
              LOCAL_RANK=1 tightknit rank
              wait $first
          env:
            - {name: NCCL_HOSTID, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}} # NVLink
          resources:
            limits:
              nvidia.com/gpu: 2
