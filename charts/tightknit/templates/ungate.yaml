{{- if ne .Values.mode "audit" }}
{{- $name := printf "%s-ungate" (include "tightknit.name" .) }}
{{- /* The Job runs once the webhook is gone, so that no pod is gated after it. */}}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $rules := list "{apiGroups: [''], resources: [pods], verbs: [list, patch]}" }}
{{- if eq .Values.mode "dra" }}
{{- $rules = concat $rules (list
  "{apiGroups: [''], resources: [pods/status], verbs: [patch]}"
  "{apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, delete]}") }}
{{- end }}
{{- $account := dict "root" . "component" "ungate" "rules" $rules "annotations" $hook }}
{{- include "tightknit.account" $account }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  activeDeadlineSeconds: 240
  template:
    spec:
      restartPolicy: OnFailure
      serviceAccountName: {{ $name }}
      {{- include "tightknit.pod" (list . .Values.controller) | nindent 6 }}
      {{- include "tightknit.unprivileged" . | nindent 6 }}
      containers:
        - name: ungate
          {{- include "tightknit.container" . | nindent 10 }}
          args: [kube, ungate]
          resources: {{ toJson .Values.controller.resources }}
{{- end }}
