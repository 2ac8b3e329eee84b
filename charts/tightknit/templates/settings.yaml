apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tightknit.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tightknit.labels" (list . "settings") | nindent 4 }}
data:
  weights.yaml: {{ toJson .Values.weights }}
  queues.yaml: {{ toJson .Values.service.queues }}
  domains.txt: {{ toJson .Values.service.domains }}
  gpu-operator.sh: {{ .Files.Get "files/gpu-operator.sh" | toJson }}
  values.json: {{ include "tightknit.recordedValues" . | toJson }}
  {{- if .Values.simulated.enabled }}
  topology.txt: {{ .Values.simulated.topology | default (.Files.Get "files/pairs.txt") | toJson }}
  {{- end }}

{{/* The values in force, for `tightknit kube check`. It is a list of names, since .Values has the credentials too. */}}
{{- define "tightknit.recordedValues" -}}
{{- $values := pick .Values "mode" "image" "resource" "credentials" "controller" "scheduler" "hostNetwork" "ipv6" }}
{{- $node := set (deepCopy .Values.node) "gpuOperator" (eq (include "tightknit.hasOperator" .) "true") }}
{{- $_ := set $values "node" $node }}
{{- $_ = set $values "simulated" (pick .Values.simulated "enabled") }}
{{- $_ = set $values "service" (pick .Values.service "etcd" "volume" "priorityClassName") }}
{{- $_ = set $values "priorityQuota" (.Values.priorityQuota | default false) }}
{{- toJson $values }}
{{- end }}
