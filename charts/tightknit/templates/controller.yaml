{{- if ne .Values.mode "audit" }}
{{- include "tightknit.generate" . }}
{{- $name := include "tightknit.name" . }}
{{- $values := .Values.controller }}
{{- $rules := list
  "{apiGroups: [''], resources: [pods], verbs: [list, watch, patch, delete]}"
  "{apiGroups: [''], resources: [pods/status], verbs: [patch]}"
  "{apiGroups: [batch], resources: [jobs], verbs: [get]}"
  "{apiGroups: [''], resources: [nodes], verbs: [list, watch]}"
  "{apiGroups: [''], resources: [pods/binding, events, secrets, services], verbs: [create]}" }}
{{- if eq .Values.mode "dra" }}
{{- $rules = concat $rules (list
  "{apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch, create, delete]}"
  "{apiGroups: [resource.k8s.io], resources: [resourceslices, deviceclasses], verbs: [list, watch]}") }}
{{- end }}
{{- include "tightknit.account" (dict "root" . "component" "controller" "rules" $rules) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tightknit.labels" (list . "controller") | nindent 4 }}
spec:
  selector: {{- include "tightknit.selector" (list . "controller") | nindent 4 }}
  ports: [{name: extender, port: 7451}, {name: webhooks, port: 7452, targetPort: webhooks}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tightknit.labels" (list . "controller") | nindent 4 }}
spec:
  # Two would ask for each gang twice.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tightknit.selector" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tightknit.labels" (list . "controller") | nindent 8 }}
      annotations:
        checksum/certificates: {{ print (get .Values.generated.server "tls.crt") (get .Values.generated.client "ca.crt") | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}-controller
      priorityClassName: {{ $values.priorityClassName | default "" | quote }}
      {{- include "tightknit.pod" (list . $values) | nindent 6 }}
      {{- include "tightknit.unprivileged" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "tightknit.container" . | nindent 10 }}
          args:
            - kube
            - controller
            - --listen={{ include "tightknit.anyAddress" $ }}:7451
            - --webhook-listen={{ include "tightknit.anyAddress" $ }}:{{ include "tightknit.webhookPort" . }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --client-ca=/clients/ca.crt
            - --resource={{ .Values.resource }}
            - --domain-labels={{ include "tightknit.domainLabels" . }}
            - --bind-seconds={{ int $values.bindSeconds }}
            {{- if eq .Values.mode "dra" }}
            - --dra
            {{- end }}
            {{- if $values.queueByNamespace }}
            - --queue-by-namespace
            {{- end }}
          env: {{- include "tightknit.accessVariables" . | nindent 12 }}
          ports: [{name: extender, containerPort: 7451}, {name: webhooks, containerPort: {{ include "tightknit.webhookPort" . }}}]
          livenessProbe: {httpGet: {path: /healthz, port: webhooks, scheme: HTTPS}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: webhooks, scheme: HTTPS}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: access, mountPath: /access, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: clients, mountPath: /clients, readOnly: true}
      volumes:
        {{- include "tightknit.accessVolume" . | nindent 8 }}
        - {name: tls, secret: {secretName: {{ $name }}-tls}}
        - {name: clients, secret: {secretName: {{ $name }}-extender-client, items: [{key: ca.crt, path: ca.crt}]}}
{{- end }}
