{{- $classes := list }}
{{- range list .Values.node.priorityClassName .Values.controller.priorityClassName .Values.service.priorityClassName }}
{{- if hasPrefix "system-" (default "" .) }}
{{- $classes = append $classes . | uniq }}
{{- end }}
{{- end }}
{{- if and .Values.priorityQuota $classes (ne .Release.Namespace "kube-system") }}
# Outside kube-system, GKE admits a pod of a system class only if a quota covers that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "tightknit.name" . }}-critical-pods
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tightknit.labels" (list . "settings") | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions: [{scopeName: PriorityClass, operator: In, values: {{ toJson $classes }}}]
{{- end }}
