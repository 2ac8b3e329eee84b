{{- if .Values.networkPolicy.enabled }}
{{- $ours := dict "matchLabels" (dict "app.kubernetes.io/name" "tightknit" "app.kubernetes.io/instance" .Release.Name) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tightknit.name" . }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector: {{ toJson $ours }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7450}, {port: 7453}]
      from: {{ append .Values.networkPolicy.from (dict "podSelector" $ours) | toJson }}
    # No selector can name the control plane. The extender checks certificates, and the webhooks change nothing.
    - ports: [{port: 7451}, {port: {{ include "tightknit.webhookPort" . }}}]
{{- end }}
