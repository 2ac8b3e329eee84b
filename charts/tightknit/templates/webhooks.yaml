{{- if ne .Values.mode "audit" }}
{{- include "tightknit.generate" . }}
{{- $name := include "tightknit.name" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}.{{ .Release.Namespace }}
  labels: {{- include "tightknit.labels" (list . "controller") | nindent 4 }}
  {{- if eq (include "tightknit.certificateSource" .) "cert-manager" }}
  annotations: {cert-manager.io/inject-ca-from: {{ printf "%s/%s-tls" .Release.Namespace $name | quote }}}
  {{- end }}
webhooks:
  # The queue's and the scheduler's webhooks fail silently. These two entries make `helm test` and
  # `tightknit kube check` call them, and fail aloud.
  {{- range $entry, $path := dict "test" "/scheduler/default-scheduler" "test-queue" "/queue" }}
  - name: {{ $entry }}.tightknit.internal
    failurePolicy: Fail
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}}
    objectSelector:
      matchLabels: {{- include "tightknit.selector" (list $ "test") | nindent 8 }}
    {{- include "tightknit.webhook" (list $ $path) | nindent 4 }}
  {{- end }}
  - name: gang.tightknit.internal
    # Without its gate a gang would start in part. No other pod is sent here, so no other can be held up.
    failurePolicy: Fail
    objectSelector:
      matchExpressions: [{key: tightknit/gang, operator: Exists}]
    {{- include "tightknit.webhook" (list . "/gang") | nindent 4 }}
  {{- if eq .Values.mode "dra" }}
  - name: claims.tightknit.internal
    failurePolicy: Ignore
    matchConditions:
      - name: has-claims
        expression: has(object.spec.resourceClaims)
    {{- include "tightknit.webhook" (list . "/claims") | nindent 4 }}
  {{- else }}
  - name: queue.tightknit.internal
    failurePolicy: Ignore
    matchConditions:
      {{- include "tightknit.hasGpus" . | nindent 6 }}
      {{- if not .Values.controller.queueByNamespace }}
      - name: has-queue
        expression: >-
          has(object.metadata.annotations) && 'tightknit/queue' in object.metadata.annotations ||
          has(object.metadata.labels) && 'tightknit/queue' in object.metadata.labels
      {{- end }}
    {{- include "tightknit.webhook" (list . "/queue") | nindent 4 }}
  {{- end }}
  {{- if and (eq .Values.mode "schedule") .Values.scheduler.enabled .Values.scheduler.takeGpuPods }}
  - name: scheduler.tightknit.internal
    failurePolicy: Ignore
    matchConditions:
      - name: default-scheduler
        expression: object.spec.schedulerName == 'default-scheduler'
      {{- include "tightknit.hasGpus" . | nindent 6 }}
    {{- include "tightknit.webhook" (list . (printf "/scheduler/%s" .Values.scheduler.name)) | nindent 4 }}
  {{- end }}
{{- end }}

{{/* A webhook's match condition. A sidecar is an init container. */}}
{{- define "tightknit.hasGpus" -}}
- name: has-gpus
  expression: >-
    [object.spec.containers, has(object.spec.initContainers) ? object.spec.initContainers : []].exists(cs,
    cs.exists(c, has(c.resources.limits) && '{{ .Values.resource }}' in c.resources.limits))
{{- end }}

{{- define "tightknit.webhook" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
sideEffects: None
timeoutSeconds: 3
rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
clientConfig:
  {{- with include "tightknit.caBundle" $root }}
  caBundle: {{ . }}
  {{- end }}
  service:
    name: {{ include "tightknit.name" $root }}-controller
    namespace: {{ $root.Release.Namespace | quote }}
    port: 7452
    path: {{ last . }}
{{- end }}
