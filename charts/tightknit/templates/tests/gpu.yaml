{{- if ne .Values.mode "audit" }}
{{- $isDra := eq .Values.mode "dra" }}
{{- if $isDra }}
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: {{ include "tightknit.name" . }}-test-gpu
  namespace: {{ .Release.Namespace | quote }}
spec: {spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}]}}}
---
{{- end }}
# A gang of one, which takes the gang's webhook, a grant, the device plugin and NVIDIA's toolkit.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "tightknit.name" . }}-test-gpu
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "tightknit.labels" (list . "test-gpu") | nindent 4 }}
    tightknit/gang: {{ include "tightknit.name" . }}-test
    tightknit/gang-size: "1"
  annotations:
    helm.sh/hook: test
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    {{- with (.Values.test).queue }}
    tightknit/queue: {{ quote . }}
    {{- end }}
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 120
  automountServiceAccountToken: false
  {{- with (.Values.test).runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  {{- include "tightknit.pod" (list . .Values.node) | nindent 2 }}
  {{- include "tightknit.unprivileged" . | nindent 2 }}
  {{- if $isDra }}
  resourceClaims: [{name: gpu, resourceClaimTemplateName: {{ include "tightknit.name" . }}-test-gpu}]
  {{- end }}
  containers:
    - name: gpu
      {{- include "tightknit.container" . | nindent 6 }}
      command:
        - sh
        - -ec
        - |
          fail() { echo "$1"; exit 1; }
          [ -n "$WORLD_SIZE" ] || fail "The gang's webhook did not see this pod. Read the controller's log."
          {{- if not $isDra }}
          [ -n "$TIGHTKNIT_GPUS" ] || fail "Another device plugin gave this pod its GPU. Remove that plugin."
          {{- end }}
          {{- if not .Values.simulated.enabled }}
          tightknit topo || fail "This pod is charged for a GPU and cannot see it. Check node.gpuOperator, node.cdi and test.runtimeClassName."
          {{- end }}
      {{- if $isDra }}
      resources: {claims: [{name: gpu}]}
      {{- else }}
      resources: {limits: {{ dict .Values.resource 1 | toJson }}}
      {{- end }}
{{- end }}
