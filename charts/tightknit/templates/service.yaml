{{- if ne .Values.mode "audit" }}
{{- include "tightknit.generate" . }}
{{- $name := include "tightknit.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $values := .Values.service }}
{{- if and (gt (int $values.replicas) 1) (not $values.etcd.url) }}
{{- fail "several replicas share their state through etcd; set service.etcd.url, or service.replicas=1" }}
{{- end }}
{{- if ne (empty $values.etcd.user) (empty $values.etcd.passwordSecret) }}
{{- fail "set both service.etcd.user and service.etcd.passwordSecret, or neither" }}
{{- end }}
{{- $rules := list
  "{apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}" }}
{{- include "tightknit.account" (dict "root" . "component" "service" "rules" $rules) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "tightknit.labels" (list . "service") | nindent 4 }}
spec:
  selector: {{- include "tightknit.selector" (list . "service") | nindent 4 }}
  ports: [{name: https, port: 7450}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-peers
  namespace: {{ quote $namespace }}
  labels: {{- include "tightknit.labels" (list . "peers") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tightknit.selector" (list . "service") | nindent 4 }}
  ports: [{name: https, port: 7450}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "tightknit.labels" (list . "service") | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  serviceName: {{ $name }}-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tightknit.selector" (list . "service") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tightknit.labels" (list . "service") | nindent 8 }}
      annotations:
        checksum/settings: {{ list .Values.weights $values.queues $values.domains (include "tightknit.tokensFile" .) (get .Values.generated.server "tls.crt") | toJson | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}-service
      priorityClassName: {{ $values.priorityClassName | default "" | quote }}
      {{- include "tightknit.pod" (list . $values) | nindent 6 }}
      {{- include "tightknit.unprivileged" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tightknit.selector" (list . "service") | nindent 14 }}
      containers:
        - name: service
          {{- include "tightknit.container" . | nindent 10 }}
          args:
            - serve
            - --listen={{ include "tightknit.anyAddress" $ }}:7450
            - --advertise-url={{ include "tightknit.url" . }}
            - --weights={{ include "tightknit.weights" . }}
            - --domain-labels={{ include "tightknit.domainLabels" . }}
            - --tokens=/tokens/tokens.yaml
            - --kube-node-account={{ $namespace }}/{{ $name }}-node
            - --kube-admin-account={{ $namespace }}/{{ $name }}-controller
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- if $values.queues }}
            - --queues=/settings/queues.yaml
            {{- end }}
            {{- if $values.domains }}
            - --domains=/settings/domains.txt
            {{- end }}
            {{- if $values.etcd.url }}
            - {{ printf "--store=%s" $values.etcd.url | quote }}
            - --etcd-compact-seconds={{ int $values.etcd.compactSeconds }}
            - --peer-url=https://$(POD_NAME).{{ $name }}-peers.{{ $namespace }}.svc:7450
            - --peer-ca=/tls/ca.crt
            {{- else }}
            - --data-dir=/data/state
            {{- end }}
            {{- if $values.etcd.tlsSecret }}
            - --etcd-ca=/etcd/ca.crt
            - --etcd-cert=/etcd/tls.crt
            - --etcd-key=/etcd/tls.key
            {{- end }}
            {{- with $values.etcd.user }}
            - {{ printf "--etcd-user=%s" . | quote }}
            - --etcd-password-file=/etcd-login/password
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports: [{name: https, containerPort: 7450}]
          # The port opens only after recovery.
          startupProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}, periodSeconds: 1, failureThreshold: 600}
          livenessProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: https, scheme: HTTPS}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: settings, mountPath: /settings, readOnly: true}
            - {name: tokens, mountPath: /tokens, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- if not $values.etcd.url }}
            - {name: data, mountPath: /data}
            {{- end }}
            {{- if $values.etcd.tlsSecret }}
            - {name: etcd, mountPath: /etcd, readOnly: true}
            {{- end }}
            {{- if $values.etcd.passwordSecret }}
            - {name: etcd-login, mountPath: /etcd-login, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ $name }}}}
        - {name: tokens, secret: {secretName: {{ $name }}-tokens}}
        - {name: tls, secret: {secretName: {{ $name }}-tls}}
        {{- with $values.etcd.tlsSecret }}
        - {name: etcd, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $values.etcd.passwordSecret }}
        - {name: etcd-login, secret: {secretName: {{ quote . }}}}
        {{- end }}
  {{- if not $values.etcd.url }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote $values.volume.size }}}}
        {{- with $values.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
{{- end }}
