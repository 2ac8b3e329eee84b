{{- if ne .Values.mode "audit" }}
{{- $budgets := dict }}
{{- if gt (int .Values.service.replicas) 1 }}
{{- $_ := set $budgets "service" 1 }}
{{- end }}
{{- if .Values.controller.blockEviction }}
{{- $_ := set $budgets "controller" 0 }}
{{- end }}
{{- range $component, $maxUnavailable := $budgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tightknit.name" $ }}-{{ $component }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tightknit.labels" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: {{ $maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tightknit.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
