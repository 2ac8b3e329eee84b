{{- if ne .Values.mode "audit" }}
{{- $name := include "tightknit.name" . }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tightknit.labels" (list . "test") | nindent 4 }}
  annotations: {helm.sh/hook: test, helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"}
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 120
  automountServiceAccountToken: false
  {{- include "tightknit.pod" (list . .Values.controller) | nindent 2 }}
  {{- include "tightknit.unprivileged" . | nindent 2 }}
  containers:
    - name: nodes
      {{- include "tightknit.container" . | nindent 6 }}
      command:
        - sh
        - -ec
        - |
          tightknit nodes
          tightknit nodes --format json | grep -q '"agent":"reporting"' && exit
          echo "No node reports. Label a GPU node tightknit/role=device-plugin, and read its pod's log."
          exit 1
      env: {{- include "tightknit.accessVariables" . | nindent 8 }}
      volumeMounts: [{name: access, mountPath: /access, readOnly: true}]
  volumes:
    - name: access
      projected:
        sources:
          - secret: {name: {{ $name }}-token-monitor}
          - secret: {name: {{ $name }}-tls, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}
