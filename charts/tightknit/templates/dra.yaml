{{- if eq .Values.mode "dra" }}
{{- if semverCompare "<1.34.0-0" .Capabilities.KubeVersion.Version }}
{{- fail "mode=dra needs Kubernetes 1.34 or later, which serves resource.k8s.io/v1. Use mode=schedule." }}
{{- end }}
{{- $name := include "tightknit.name" . }}
{{- $namespace := .Release.Namespace }}
# The node pods read claims, to tell one with admin access from a tenant.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "{{ $namespace }}:{{ $name }}-node"}
rules: [{apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "{{ $namespace }}:{{ $name }}-node"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $namespace }}:{{ $name }}-node"}
subjects: [{kind: ServiceAccount, name: {{ $name }}-node, namespace: {{ quote $namespace }}}]
{{- $rules := list
  (printf "{apiGroups: [apps], resources: [deployments], resourceNames: [%s-controller], verbs: [get]}" $name)
  "{apiGroups: [''], resources: [pods], verbs: [list, patch]}"
  "{apiGroups: [''], resources: [pods/status], verbs: [patch]}"
  "{apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, delete]}" }}
{{- include "tightknit.account" (dict "root" . "component" "fallback" "rules" $rules) }}
---
# Lifts the gates of pods with claims while the controller is down.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-fallback
  namespace: {{ quote $namespace }}
  labels: {{- include "tightknit.labels" (list . "fallback") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tightknit.selector" (list . "fallback") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tightknit.labels" (list . "fallback") | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}-fallback
      priorityClassName: {{ .Values.controller.priorityClassName | default "" | quote }}
      {{- include "tightknit.pod" (list . .Values.controller) | nindent 6 }}
      {{- include "tightknit.unprivileged" . | nindent 6 }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "tightknit.selector" (list . "controller") | nindent 20 }}
      containers:
        - name: fallback
          {{- include "tightknit.container" . | nindent 10 }}
          args:
            - kube
            - dra-fallback
            - --deployment={{ $name }}-controller
            - --after-seconds={{ .Values.controller.fallbackSeconds | default 60 | int }}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 512Mi}
{{- end }}
