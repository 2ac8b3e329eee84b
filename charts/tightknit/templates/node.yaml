{{- $name := include "tightknit.name" . }}
{{- $values := .Values.node }}
{{- $isAudit := eq .Values.mode "audit" }}
{{- $kubeletRole := ternary "dra" "device-plugin" (eq .Values.mode "dra") }}
{{- $hasOperator := eq (include "tightknit.hasOperator" .) "true" }}
# This account's token is for the service. It has no rights in Kubernetes, but with mode=dra to read claims.
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}-node, namespace: {{ .Release.Namespace | quote }}}
automountServiceAccountToken: false
{{- range $role := ternary (list "audit") (list $kubeletRole "agent") $isAudit }}
{{- $label := ternary "device-plugin" $role (eq $role "dra") }}
{{- $socket := printf "/kubelet/device-plugins/tightknit-%s.sock" (base $.Values.resource | trunc 24) }}
{{- $followsOperator := and $hasOperator (eq $role "device-plugin") (not $values.cdi) }}
{{- $watchesMig := and (eq $role "device-plugin") (has $.Values.migStrategy (list "single" "mixed")) (not $.Values.simulated.enabled) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-{{ $role }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tightknit.labels" (list $ $role) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tightknit.selector" (list $ $role) | nindent 6 }}
  updateStrategy: {rollingUpdate: {maxUnavailable: 10%}}
  template:
    metadata:
      labels: {{- include "tightknit.labels" (list $ $role) | nindent 8 }}
      annotations:
        {{- $authority := "" }}
        {{- if not $isAudit }}
        {{- include "tightknit.generate" $ }}
        {{- $authority = get $.Values.generated.server "ca.crt" }}
        {{- end }}
        checksum/settings: {{ list $.Values.weights $.Values.simulated $authority | toJson | sha256sum }}
        {{- if $hasOperator }}
        # In NRI mode the Operator has no RuntimeClass, and this brings NVML.
        nvidia.cdi.k8s.io/container.{{ $role }}: management.nvidia.com/gpu=all
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}-node
      {{- if eq $role "dra" }}
      automountServiceAccountToken: true
      {{- end }}
      {{- include "tightknit.pod" (list $ $values) | nindent 6 }}
      priorityClassName: {{ quote $values.priorityClassName }}
      {{- with $values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- if eq $role "agent" }}
      {{- include "tightknit.unprivileged" $ | nindent 6 }}
      # NVML lists only the processes of the caller's namespace.
      hostPID: {{ not $.Values.simulated.enabled }}
      {{- else }}
      # Only root can open the kubelet's sockets.
      securityContext: {runAsUser: 0}
      {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: tightknit/role, operator: In, values: [{{ $label }}]}
                  {{- include "tightknit.notPaused" $ | nindent 18 }}
              {{- if or $isAudit (eq $label $values.defaultRole) }}
              {{- $gpuLabels := list "nvidia.com/gpu.present" "feature.node.kubernetes.io/pci-10de.present" "feature.node.kubernetes.io/pci-0302_10de.present" }}
              {{- range ternary (list "") $gpuLabels $.Values.simulated.enabled }}
              - matchExpressions:
                  - {key: tightknit/role, operator: DoesNotExist}
                  {{- include "tightknit.notPaused" $ | nindent 18 }}
                  {{- with . }}
                  - {key: {{ . }}, operator: In, values: ["true"]}
                  {{- end }}
              {{- end }}
              {{- end }}
              {{- if and $isAudit $values.driverDir }}
              - matchExpressions:
                  - {key: tightknit/role, operator: DoesNotExist}
                  - {key: cloud.google.com/gke-accelerator, operator: Exists}
              {{- end }}
      {{- if $followsOperator }}
      initContainers:
        - name: gpu-operator
          {{- include "tightknit.image" $ | nindent 10 }}
          {{- include "tightknit.privileged" $ | nindent 10 }}
          command: [sh, -c, sh /settings/gpu-operator.sh >/exposure/flags]
          env:
            - {name: HOST, value: /host}
            - {name: TOOLKIT_DIR, value: {{ $values.toolkitDir | default "/usr/local/nvidia/toolkit" | quote }}}
            - {name: IMEX_CHANNELS, value: {{ join " " $values.imexChannels | quote }}}
            - {name: DEVICE_NODES, value: {{ quote $values.deviceNodes }}}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: settings, mountPath: /settings, readOnly: true}
            - {name: exposure, mountPath: /exposure}
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
      {{- end }}
      containers:
        - name: {{ $role }}
          {{- include "tightknit.image" $ | nindent 10 }}
          {{- if or $values.privileged $values.driverDir }}
          {{- include "tightknit.privileged" $ | nindent 10 }}
          {{- else if $watchesMig }}
          # NVIDIA's runtime lets only a container with SYS_ADMIN watch MIG instances.
          securityContext: {readOnlyRootFilesystem: true, capabilities: {add: [SYS_ADMIN]}}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- else }}
          {{- include "tightknit.confined" $ | nindent 10 }}
          {{- end }}
          {{- if $followsOperator }}
          command: [sh, -c, 'exec tightknit "$@" `cat /exposure/flags`', sh]
          {{- end }}
          args:
            {{- if $isAudit }}
            - audit
            - --metrics-listen={{ include "tightknit.anyAddress" $ }}:7453
            {{- else if eq $role "agent" }}
            - agent
            - --node=$(NODE_NAME)
            {{- else }}
            - kube
            - {{ ternary "dra-node" "device-plugin" (eq $role "dra") }}
            - --node=$(NODE_NAME)
            - --kubelet-dir=/kubelet
            - --resource={{ $.Values.resource }}
            - --weights={{ include "tightknit.weights" $ }}
            {{- if $.Values.simulated.enabled }}
            - --topology=/settings/topology.txt
            - --simulated-state=/simulated/state.yaml
            {{- end }}
            {{- end }}
            {{- if eq $role "device-plugin" }}
            {{- with include "tightknit.sharingFlags" $ | trim }}
            {{- . | nindent 12 }}
            {{- end }}
            {{- with $values.cdi }}
            - --cdi={{ . }}
            {{- end }}
            {{- if not $followsOperator }}
            {{- if $values.deviceNodes }}
            - --device-nodes
            {{- end }}
            {{- with $values.imexChannels }}
            - --imex-channels={{ join "," . }}
            {{- end }}
            {{- end }}
            {{- end }}
          # With these variables, a bare `tightknit audit` works in the pod.
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: TIGHTKNIT_KUBELET_DIR, value: /kubelet}
            - {name: TIGHTKNIT_RESOURCE, value: {{ $.Values.resource }}}
            - {name: TIGHTKNIT_WEIGHTS, value: {{ include "tightknit.weights" $ }}}
            {{- if $.Values.simulated.enabled }}
            - {name: TIGHTKNIT_TOPOLOGY, value: /settings/topology.txt}
            - {name: TIGHTKNIT_SIMULATED_STATE, value: /simulated/state.yaml}
            {{- else }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
            {{- if $watchesMig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- if $values.driverDir }}
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
            {{- end }}
            {{- if not $isAudit }}
            {{- include "tightknit.accessVariables" $ | nindent 12 }}
            {{- end }}
          {{- if $isAudit }}
          ports: [{name: metrics, containerPort: 7453}]
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /metrics, port: metrics}, timeoutSeconds: 5}
          {{- else if eq $role "device-plugin" }}
          startupProbe: {exec: {command: [test, -S, {{ $socket }}]}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 60}
          readinessProbe: {exec: {command: [test, -S, {{ $socket }}]}, timeoutSeconds: 5}
          {{- end }}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: settings, mountPath: /settings, readOnly: true}
            {{- if $values.driverDir }}
            - {name: driver, mountPath: /usr/local/nvidia, readOnly: true}
            {{- end }}
            {{- if $.Values.simulated.enabled }}
            - {name: simulated, mountPath: /simulated}
            {{- end }}
            {{- if not $isAudit }}
            - {name: access, mountPath: /access, readOnly: true}
            {{- end }}
            {{- if ne $role "agent" }}
            - {name: pod-resources, mountPath: /kubelet/pod-resources, readOnly: true}
            {{- end }}
            {{- if eq $role "device-plugin" }}
            - {name: device-plugins, mountPath: /kubelet/device-plugins}
            {{- end }}
            {{- if $followsOperator }}
            - {name: exposure, mountPath: /exposure, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ $name }}}}
        {{- with $values.driverDir }}
        - {name: driver, hostPath: {path: {{ quote . }}, type: Directory}}
        {{- end }}
        {{- if $.Values.simulated.enabled }}
        - {name: simulated, emptyDir: {sizeLimit: 1Mi}}
        {{- end }}
        {{- if not $isAudit }}
        {{- include "tightknit.accessVolume" $ | nindent 8 }}
        {{- end }}
        {{- if ne $role "agent" }}
        - {name: pod-resources, hostPath: {path: {{ printf "%s/pod-resources" $values.kubeletDir | quote }}, type: Directory}}
        {{- end }}
        {{- if eq $role "device-plugin" }}
        - {name: device-plugins, hostPath: {path: {{ printf "%s/device-plugins" $values.kubeletDir | quote }}, type: Directory}}
        {{- end }}
        {{- if $followsOperator }}
        - {name: exposure, emptyDir: {sizeLimit: 1Mi}}
        - {name: host, hostPath: {path: /, type: Directory}}
        {{- end }}
{{- end }}

{{/*
Our pods keep NVML open, and so the driver in use. The GPU Operator stops such pods by these labels.
NotIn also matches a node without them. Only Operators from 26.7 on have the second.
*/}}
{{- define "tightknit.notPaused" -}}
- {key: nvidia.com/gpu.deploy.device-plugin, operator: NotIn, values: [paused-for-driver-upgrade, paused-for-mig-change]}
- {key: nvidia.com/gpu.deploy.client, operator: NotIn, values: [paused-for-driver-upgrade, paused-for-mig-change]}
{{- end }}

{{/* The device plugin's flags for MIG and time-slicing. `helm upgrade --reuse-values` may bring neither value. */}}
{{- define "tightknit.sharingFlags" -}}
{{- if has .Values.migStrategy (list "single" "mixed") }}
- --mig-strategy={{ .Values.migStrategy }}
{{- end }}
{{- $sharing := .Values.sharing | default dict }}
{{- with $sharing.timeSlicing }}
{{- range .resources }}
- --time-slicing={{ .name }}={{ .replicas }}
{{- end }}
{{- if .renameByDefault }}
- --rename-shared
{{- end }}
{{- if .failRequestsGreaterThanOne }}
- --fail-requests-greater-than-one
{{- end }}
{{- end }}
{{- if eq ($sharing.allocationPolicy | default "") "distributed" }}
- --replica-policy=distributed
{{- end }}
{{- end }}
