{{- define "tightknit.name" -}}
{{ ternary .Release.Name (printf "%s-tightknit" .Release.Name) (contains "tightknit" .Release.Name) | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "tightknit.url" -}}
https://{{ include "tightknit.name" . }}.{{ .Release.Namespace }}.svc:7450
{{- end }}

{{- define "tightknit.anyAddress" -}}
{{ if .Values.ipv6 }}[::]{{ else }}0.0.0.0{{ end }}
{{- end }}

{{- define "tightknit.webhookPort" -}}
{{ .Values.controller.webhookPort | default (ternary 7452 10250 .Values.hostNetwork) | int }}
{{- end }}

{{/* `true` if the GPU Operator manages the GPU nodes. */}}
{{- define "tightknit.hasOperator" -}}
{{- if eq (toString .Values.node.gpuOperator) "auto" }}
{{- and (.Capabilities.APIVersions.Has "nvidia.com/v1/ClusterPolicy") (not .Values.simulated.enabled) }}
{{- else }}
{{- eq (toString .Values.node.gpuOperator) "true" }}
{{- end }}
{{- end }}

{{/* The labels that select a component's pods. Takes (list ROOT COMPONENT). */}}
{{- define "tightknit.selector" -}}
app.kubernetes.io/name: tightknit
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* All labels of a component's objects. Takes (list ROOT COMPONENT). */}}
{{- define "tightknit.labels" -}}
{{ include "tightknit.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* The fields that every pod spec has. Takes (list ROOT VALUES), such as .Values.node. */}}
{{- define "tightknit.pod" -}}
{{- $root := first . -}}
{{- $values := last . -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
{{- if $root.Values.hostNetwork }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
{{- end }}

{{- define "tightknit.unprivileged" -}}
securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532}
{{- end }}

{{- define "tightknit.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "tightknit.privileged" -}}
securityContext: {privileged: true, readOnlyRootFilesystem: true}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "tightknit.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "tightknit.container" -}}
{{ include "tightknit.image" . }}
{{ include "tightknit.confined" . }}
{{- end }}

{{- define "tightknit.weights" -}}
{{ ternary .Values.weights "/settings/weights.yaml" (has .Values.weights (list "default" "hadoop")) }}
{{- end }}

{{/* The variables with which a pod calls the service, using its ServiceAccount token. */}}
{{- define "tightknit.accessVariables" -}}
- {name: TIGHTKNIT_URL, value: {{ include "tightknit.url" . | quote }}}
- {name: TIGHTKNIT_CA_FILE, value: /access/ca.crt}
- {name: TIGHTKNIT_TOKEN_FILE, value: /access/token}
{{- end }}

{{/* The volume with that token and the service's authority. */}}
{{- define "tightknit.accessVolume" -}}
- name: access
  projected:
    sources:
      - serviceAccountToken: {audience: tightknit, expirationSeconds: 3600, path: token}
      - secret: {name: {{ include "tightknit.name" . }}-tls, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}

{{/*
A component's ServiceAccount, with a ClusterRole and its binding.
Takes a dict of `root`, `component`, `rules` and, optionally, `annotations`.
*/}}
{{- define "tightknit.account" -}}
{{- $root := .root }}
{{- $annotations := .annotations | default dict | toJson }}
{{- $name := printf "%s-%s" (include "tightknit.name" $root) .component }}
{{- $roleName := printf "%s:%s" $root.Release.Namespace $name }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ $root.Release.Namespace | quote }}, annotations: {{ $annotations }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ quote $roleName }}, annotations: {{ $annotations }}}
rules:
{{- range .rules }}
  - {{ . }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ quote $roleName }}, annotations: {{ $annotations }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $roleName }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $root.Release.Namespace | quote }}}]
{{- end }}

{{/* An upgrade with --reuse-values from a release without the value gets the default. */}}
{{- define "tightknit.domainLabels" -}}
{{ hasKey .Values "domainLabels" | ternary (join "," .Values.domainLabels | default "none") "default" }}
{{- end }}
