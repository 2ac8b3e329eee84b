{{- define "tightknit.name" -}}
{{ ternary .Release.Name (printf "%s-tightknit" .Release.Name) (contains "tightknit" .Release.Name) | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "tightknit.url" -}}
https://{{ include "tightknit.name" . }}.{{ .Release.Namespace }}.svc:7450
{{- end }}

{{/* These two take the root and a component's name. */}}
{{- define "tightknit.selector" -}}
app.kubernetes.io/name: tightknit
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tightknit.labels" -}}
{{ include "tightknit.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Takes the root and the values of the pod's part. */}}
{{- define "tightknit.pod" -}}
{{- $root := first . -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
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

{{- define "tightknit.container" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "tightknit.confined" . }}
{{- end }}

{{- define "tightknit.weights" -}}
{{ ternary .Values.weights "/settings/weights.yaml" (has .Values.weights (list "default" "hadoop")) }}
{{- end }}

{{/* The way to the service for a pod that Kubernetes vouches for: its variables, and their volume. */}}
{{- define "tightknit.accessVariables" -}}
- {name: TIGHTKNIT_URL, value: {{ include "tightknit.url" . | quote }}}
- {name: TIGHTKNIT_CA_FILE, value: /access/ca.crt}
- {name: TIGHTKNIT_TOKEN_FILE, value: /access/token}
{{- end }}

{{- define "tightknit.accessVolume" -}}
- name: access
  projected:
    sources:
      - serviceAccountToken: {audience: tightknit, expirationSeconds: 3600, path: token}
      - secret: {name: {{ include "tightknit.name" . }}-tls, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}

{{/* Takes the root, a component, its rules, and annotations. */}}
{{- define "tightknit.account" -}}
{{- $root := first . }}
{{- $name := printf "%s-%s" (include "tightknit.name" $root) (index . 1) }}
{{- $wide := printf "%s:%s" $root.Release.Namespace $name }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ $root.Release.Namespace | quote }}, annotations: {{ toJson (last .) }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ quote $wide }}, annotations: {{ toJson (last .) }}}
rules:
{{- range index . 2 }}
  - {{ . }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ quote $wide }}, annotations: {{ toJson (last .) }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $wide }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $root.Release.Namespace | quote }}}]
{{- end }}
