{{- if ne .Values.mode "audit" }}
{{- include "tightknit.generate" . }}
{{- $name := include "tightknit.name" . }}
{{- $secrets := dict }}
{{- if .Values.generated.server }}
{{- $secrets = dict "tls" .Values.generated.server "extender-client" .Values.generated.client }}
{{- end }}
{{- $_ := set $secrets "extender" (dict "extender.yaml" (printf "%s\n" (include "tightknit.extender" .) | b64enc)) }}
{{- if .Values.generated.tokens }}
{{- $_ := set $secrets "tokens" (dict "tokens.yaml" (include "tightknit.tokensFile" . | b64enc)) }}
{{- end }}
{{- range $user, $token := .Values.generated.tokens }}
{{- $_ := set $secrets (printf "token-%s" $user) (dict "token" (b64enc $token)) }}
{{- end }}
{{- range $suffix, $data := $secrets }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-{{ $suffix }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tightknit.labels" (list $ "credentials") | nindent 4 }}
data: {{ toJson $data }}
{{- end }}
{{- end }}
