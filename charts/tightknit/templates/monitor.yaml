{{- if .Values.serviceMonitor.enabled }}
{{- $name := include "tightknit.name" . }}
{{- $isAudit := eq .Values.mode "audit" }}
{{- if $isAudit }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-audit
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tightknit.labels" (list . "audit") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "tightknit.selector" (list . "audit") | nindent 4 }}
  ports: [{name: metrics, port: 7453}]
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {{- include "tightknit.selector" (list . (ternary "audit" "peers" $isAudit)) | nindent 6 }}
  endpoints:
    {{- if $isAudit }}
    - port: metrics
    {{- else }}
    - port: https
      scheme: https
      authorization: {credentials: {name: {{ $name }}-token-monitor, key: token}}
      tlsConfig:
        serverName: {{ $name }}.{{ .Release.Namespace }}.svc
        ca: {secret: {name: {{ $name }}-tls, key: ca.crt}}
    {{- end }}
{{- end }}
