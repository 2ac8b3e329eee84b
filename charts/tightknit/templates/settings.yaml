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
  {{- if .Values.simulated.enabled }}
  topology.txt: {{ .Values.simulated.topology | default (.Files.Get "files/pairs.txt") | toJson }}
  {{- end }}
