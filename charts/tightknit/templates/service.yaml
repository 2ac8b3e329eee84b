{{- if eq .Values.mode "schedule" }}
{{- include "tightknit.generate" . }}
{{- $name := include "tightknit.name" . }}
{{- $space := .Release.Namespace }}
{{- $own := .Values.service }}
{{- if and (gt (int $own.replicas) 1) (not $own.etcd.url) }}
{{- fail "several replicas share their state through etcd; set service.etcd.url, or service.replicas=1" }}
{{- end }}
{{- include "tightknit.account" (list . "service" (list "{apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}") dict) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote $space }}
  labels: {{- include "tightknit.labels" (list . "service") | nindent 4 }}
spec:
  selector: {{- include "tightknit.selector" (list . "service") | nindent 4 }}
  ports: [{name: https, port: 7450}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-peers
  namespace: {{ quote $space }}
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
  namespace: {{ quote $space }}
  labels: {{- include "tightknit.labels" (list . "service") | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  serviceName: {{ $name }}-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tightknit.selector" (list . "service") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tightknit.labels" (list . "service") | nindent 8 }}
      annotations:
        checksum/settings: {{ list .Values.weights $own.queues $own.domains (include "tightknit.tokensFile" .) (get .Values.generated.server "tls.crt") | toJson | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}-service
      {{- include "tightknit.pod" (list . $own) | nindent 6 }}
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
            - --listen=0.0.0.0:7450
            - --advertise-url={{ include "tightknit.url" . }}
            - --weights={{ include "tightknit.weights" . }}
            - --tokens=/tokens/tokens.yaml
            - --kube-node-account={{ $space }}/{{ $name }}-node
            - --kube-admin-account={{ $space }}/{{ $name }}-controller
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- if $own.queues }}
            - --queues=/settings/queues.yaml
            {{- end }}
            {{- if $own.domains }}
            - --domains=/settings/domains.txt
            {{- end }}
            {{- if $own.etcd.url }}
            - {{ printf "--store=%s" $own.etcd.url | quote }}
            - --etcd-compact-seconds={{ int $own.etcd.compactSeconds }}
            - --peer-url=https://$(POD_NAME).{{ $name }}-peers.{{ $space }}.svc:7450
            - --peer-ca=/tls/ca.crt
            {{- else }}
            - --data-dir=/data/state
            {{- end }}
            {{- if $own.etcd.tlsSecret }}
            - --etcd-ca=/etcd/ca.crt
            - --etcd-cert=/etcd/tls.crt
            - --etcd-key=/etcd/tls.key
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports: [{name: https, containerPort: 7450}]
          # The port opens only after recovery.
          startupProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}, periodSeconds: 1, failureThreshold: 600}
          livenessProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: https, scheme: HTTPS}, periodSeconds: 2, timeoutSeconds: 5}
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: settings, mountPath: /settings, readOnly: true}
            - {name: tokens, mountPath: /tokens, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- if not $own.etcd.url }}
            - {name: data, mountPath: /data}
            {{- end }}
            {{- if $own.etcd.tlsSecret }}
            - {name: etcd, mountPath: /etcd, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ $name }}}}
        - {name: tokens, secret: {secretName: {{ $name }}-tokens}}
        - {name: tls, secret: {secretName: {{ $name }}-tls}}
        {{- with $own.etcd.tlsSecret }}
        - {name: etcd, secret: {secretName: {{ quote . }}}}
        {{- end }}
  {{- if not $own.etcd.url }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote $own.volume.size }}}}
        {{- with $own.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
{{- end }}
