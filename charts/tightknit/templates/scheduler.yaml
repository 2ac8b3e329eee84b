{{- if and (eq .Values.mode "schedule") .Values.scheduler.enabled }}
{{- $name := printf "%s-scheduler" (include "tightknit.name" .) }}
{{- $namespace := .Release.Namespace }}
{{- $values := .Values.scheduler }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ quote $namespace }}}
{{- range list "kube-scheduler" "volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "{{ $namespace }}:{{ $name }}:{{ . }}"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:{{ . }}"}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $namespace }}}]
{{- end }}
---
apiVersion: v1
kind: Secret
metadata: {name: {{ $name }}, namespace: {{ quote $namespace }}}
data:
  config.yaml: {{ include "tightknit.schedulerConfig" . | b64enc }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "tightknit.labels" (list . "scheduler") | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tightknit.selector" (list . "scheduler") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tightknit.labels" (list . "scheduler") | nindent 8 }}
      annotations:
        checksum/settings: {{ include "tightknit.schedulerConfig" . | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ .Values.controller.priorityClassName | default "" | quote }}
      {{- include "tightknit.pod" (list . .Values.controller) | nindent 6 }}
      {{- include "tightknit.unprivileged" . | nindent 6 }}
      containers:
        - name: scheduler
          {{- /* An image's tag has all three numbers, which Argo CD does not give, and no provider's suffix. */}}
          {{- $version := semver (regexFind "^v[0-9.]+" .Capabilities.KubeVersion.Version) }}
          image: {{ $values.image | default (printf "registry.k8s.io/kube-scheduler:v%d.%d.%d" $version.Major $version.Minor $version.Patch) | quote }}
          {{- include "tightknit.confined" . | nindent 10 }}
          command: [kube-scheduler, --config=/config/config.yaml, --secure-port=7454, --authentication-skip-lookup]
          livenessProbe: {httpGet: {path: /healthz, port: 7454, scheme: HTTPS}, initialDelaySeconds: 15, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /healthz, port: 7454, scheme: HTTPS}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: extender, mountPath: /etc/tightknit, readOnly: true}
      volumes:
        - {name: config, secret: {secretName: {{ $name }}}}
        - name: extender
          projected:
            sources:
              - secret: {name: {{ include "tightknit.name" . }}-tls, items: [{key: ca.crt, path: ca.crt}]}
              - secret:
                  name: {{ include "tightknit.name" . }}-extender-client
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
{{- end }}

{{- define "tightknit.schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: false}
profiles: [{schedulerName: {{ quote .Values.scheduler.name }}}]
{{ include "tightknit.extender" . }}
{{- end }}
