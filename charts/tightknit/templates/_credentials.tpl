{{/*
Sets .Values.generated once for all templates, from the cluster's Secrets where they exist. `server` and
`client` are in base64. Clients have an authority of their own, so that the service's key cannot bind pods.
What the chart does not generate stays empty.
*/}}
{{- define "tightknit.generate" -}}
{{- if not .Values.generated }}
{{- $name := include "tightknit.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $generated := dict "server" dict "client" dict "users" dict "tokens" dict }}
{{- if eq (include "tightknit.certificateSource" .) "generated" }}
{{- $hosts := include "tightknit.serverNames" . | fromJsonArray }}
{{- range $side, $secret := dict "server" "tls" "client" "extender-client" }}
  {{- $data := (lookup "v1" "Secret" $namespace (printf "%s-%s" $name $secret)).data }}
  {{- if not $data }}
    {{- $ca := genCA (printf "tightknit-%s-ca" $side) 3650 }}
    {{- $pair := genSignedCert (printf "tightknit-%s" $side) (list "127.0.0.1") (ternary $hosts list (eq $side "server")) 3650 $ca }}
    {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
  {{- end }}
  {{- $_ := set $generated $side $data }}
{{- end }}
{{- end }}
{{- if ne ((.Values.credentials).tokens | default "") "existing" }}
{{- $_ := set $generated "users" (merge dict .Values.service.users (dict "monitor" (dict "role" "reader"))) }}
{{- end }}
{{- range $user, $_ := $generated.users }}
  {{- $kept := (lookup "v1" "Secret" $namespace (printf "%s-token-%s" $name $user)).data | default dict }}
  {{- $_ := set $generated.tokens $user ($kept.token | default "" | b64dec | trim | default (randAlphaNum 43)) }}
{{- end }}
{{- $_ := set .Values "generated" $generated }}
{{- end }}
{{- end }}

{{/* An upgrade with --reuse-values from a release without `credentials` gets the default. */}}
{{- define "tightknit.certificateSource" -}}
{{ (.Values.credentials).certificates | default "generated" }}
{{- end }}

{{/* The DNS names in the server's certificate, as JSON. */}}
{{- define "tightknit.serverNames" -}}
{{- $name := include "tightknit.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $hosts := list "localhost" (printf "%s.%s.svc" $name $namespace) (printf "%s-controller.%s.svc" $name $namespace) (printf "*.%s-peers.%s.svc" $name $namespace) }}
{{- concat $hosts .Values.service.extraNames | toJson }}
{{- end }}

{{/* The server's authority in base64. It is empty where cert-manager injects it. */}}
{{- define "tightknit.caBundle" -}}
{{- if eq (include "tightknit.certificateSource" .) "existing" }}
{{- required "existing certificates need their authority; add --set-file credentials.caBundle=ca.crt" .Values.credentials.caBundle | b64enc }}
{{- else }}
{{- get .Values.generated.server "ca.crt" }}
{{- end }}
{{- end }}

{{- define "tightknit.tokensFile" -}}
{{- include "tightknit.generate" . }}
{{- range $user, $entry := .Values.generated.users }}
- {{ merge (dict "name" $user "sha256" (get $.Values.generated.tokens $user | sha256sum)) $entry | toJson }}
{{- end }}
{{- end }}

{{/* The part of a KubeSchedulerConfiguration that calls the extender. */}}
{{- define "tightknit.extender" -}}
{{- include "tightknit.generate" . }}
{{- $host := printf "%s-controller.%s.svc" (include "tightknit.name" .) .Release.Namespace -}}
# Otherwise the best node is often not among those that are scored.
percentageOfNodesToScore: 100
extenders:
  # Keep it the last: it often leaves only the best node, which a later one might refuse.
  - urlPrefix: https://{{ $host }}:7451
    filterVerb: filter
    prioritizeVerb: prioritize
    preemptVerb: preempt
    bindVerb: bind
    # Our top score then counts 10,000, and all default plugins together under 2,000.
    weight: 100
    nodeCacheCapable: true
    ignorable: true
    httpTimeout: 3s
    managedResources: [{name: {{ .Values.resource }}, ignoredByScheduler: false}]
    enableHTTPS: true
    tlsConfig:
      serverName: {{ $host }}
      {{- if .Values.generated.server }}
      caData: {{ get .Values.generated.server "ca.crt" }}
      certData: {{ get .Values.generated.client "tls.crt" }}
      keyData: {{ get .Values.generated.client "tls.key" }}
      {{- else }}
      caFile: /etc/tightknit/ca.crt
      certFile: /etc/tightknit/tls.crt
      keyFile: /etc/tightknit/tls.key
      {{- end }}
{{- end }}
