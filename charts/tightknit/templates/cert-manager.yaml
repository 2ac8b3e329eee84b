{{- if and (ne .Values.mode "audit") (eq (include "tightknit.certificateSource" .) "cert-manager") }}
{{- $name := include "tightknit.name" . }}
{{- $namespace := quote .Release.Namespace }}
{{- /* The pods read a certificate only when they start, so it lasts ten years, as a generated one does. */}}
{{- $duration := "87600h0m0s" }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: {{ $name }}-self-signed, namespace: {{ $namespace }}}
spec: {selfSigned: {}}
{{- range $side, $suffix := dict "server" "tls" "client" "extender-client" }}
{{- $authority := printf "%s-%s-ca" $name $side }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: {{ $authority }}, namespace: {{ $namespace }}}
spec:
  isCA: true
  commonName: tightknit-{{ $side }}-ca
  secretName: {{ $authority }}
  duration: {{ $duration }}
  issuerRef: {name: {{ $name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: {{ $authority }}, namespace: {{ $namespace }}}
spec: {ca: {secretName: {{ $authority }}}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: {{ $name }}-{{ $suffix }}, namespace: {{ $namespace }}}
spec:
  commonName: tightknit-{{ $side }}
  secretName: {{ $name }}-{{ $suffix }}
  duration: {{ $duration }}
  usages: [digital signature, key encipherment, {{ $side }} auth]
  {{- if eq $side "server" }}
  dnsNames: {{ include "tightknit.serverNames" $ }}
  ipAddresses: [127.0.0.1]
  {{- end }}
  issuerRef: {name: {{ $authority }}}
{{- end }}
{{- end }}
