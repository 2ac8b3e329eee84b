# A pod that claims two GPUs of NVIDIA's DRA driver. Nothing in it names Tightknit.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly: {deviceClassName: gpu.nvidia.com, count: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: pair
spec:
  restartPolicy: Never
  resourceClaims: [{name: gpus, resourceClaimTemplateName: two-gpus}]
  containers:
    - name: main
      image: busybox
      command: [sleep, "5"]
      resources: {claims: [{name: gpus}]}
