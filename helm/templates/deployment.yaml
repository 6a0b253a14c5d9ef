{{- include "ctrserve.checkCaches" . -}}
{{- include "ctrserve.checkStore" . -}}
{{- $store := .Values.store | default dict -}}
{{- $start := include "ctrserve.startSeconds" . -}}
{{- $gpu := eq .Values.device "cuda" -}}
{{- $stall := int .Values.probes.stallSeconds -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "ctrserve.name" . }}
  labels: {{- include "ctrserve.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  # Ten minutes more than the start, for the image and the copy from S3.
  progressDeadlineSeconds: {{ add $start 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "ctrserve.serverSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ctrserve.serverSelector" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "ctrserve.pod" . | nindent 6 }}
      # The preStop sleep, the server's 30 s drain, and its clean-up.
      terminationGracePeriodSeconds: 50
      {{- if and $gpu .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote .Values.gpu.runtimeClassName }}
      {{- end }}
      {{- if .Values.models.s3.url }}
      initContainers:
        {{- include "ctrserve.fetchContainer" . | nindent 8 }}
        {{- if .Values.models.s3.pollSeconds }}{{ include "ctrserve.followContainer" . | nindent 8 }}{{ end }}
      {{- end }}
      containers:
        - name: server
          {{- include "ctrserve.container" . | nindent 10 }}
          args:
            - /models
            - --host=0.0.0.0
            - --http-port=8000
            - --grpc-port=8001
            - --metrics-port=8002
            - --device={{ .Values.device }}
            - --instances={{ int .Values.instances }}
            - --threads={{ include "ctrserve.threads" . }}
            {{- with include "ctrserve.text" .Values.cache }}
            - {{ printf "--cache=%s" . | quote }}
            {{- end }}
            {{- with include "ctrserve.text" .Values.hostCache }}
            - {{ printf "--host-cache=%s" . | quote }}
            {{- end }}
            {{- if .Values.access.tlsSecret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if $store.url }}
            - {{ include "ctrserve.storeArgument" . }}
            - --on-outage={{ $store.onOutage }}
            - --set=store_timeout_ms={{ int $store.timeoutMs }}
            {{- end }}
            {{- with .Values.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            - name: CTRSERVE_START_SECONDS
              value: {{ int .Values.probes.startupSeconds | quote }}
            - name: CTRSERVE_STALL_SECONDS
              value: {{ quote $stall }}
            {{- include "ctrserve.apiKeyEnv" . | nindent 12 }}
            {{- /* A Service balances connections, and a gRPC client keeps one until it is asked to reconnect. */}}
            {{- with .Values.grpcConnectionSeconds }}
            - name: CTRSERVE_GRPC_CONNECTION_SECONDS
              value: {{ int . | quote }}
            {{- end }}
            {{- with include "ctrserve.storePasswordEnv" . }}{{ nindent 12 . }}{{ end }}
            {{- if and $store.url $store.waitSeconds }}
            - name: CTRSERVE_STORE_WAIT_SECONDS
              value: {{ int $store.waitSeconds | quote }}
            {{- end }}
            {{- if not $gpu }}{{ include "ctrserve.noGpu" . | nindent 12 }}{{ end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          {{- $resources := deepCopy .Values.resources }}
          {{- if $gpu }}{{ $_ := set $resources.limits .Values.gpu.resource .Values.gpu.count }}{{ end }}
          resources: {{- toYaml $resources | nindent 12 }}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            {{- /* This waits a little longer than the server allows itself, so that it can say what went wrong. */}}
            failureThreshold: {{ add (div $start 2) 15 }}
          {{- /* These wait as long as a batch may, so that a busy pod does not look dead. */}}
          readinessProbe:
            exec:
              command: [python3, -m, serving.deploy.probe, ready, "--http=127.0.0.1:8000", --stall-seconds={{ $stall }}]
            periodSeconds: 5
            timeoutSeconds: {{ add $stall 10 }}
            failureThreshold: 1
          {{- /* The supervisor mends faults by itself, and this passes meanwhile. */}}
          livenessProbe:
            exec:
              command: [python3, -m, serving.deploy.probe, live, "--http=127.0.0.1:8000", --stall-seconds={{ $stall }}]
            periodSeconds: 10
            timeoutSeconds: {{ add $stall 10 }}
            failureThreshold: 3
          lifecycle:
            # The server closes its connections soon after SIGTERM, so wait for the Services to drop the pod.
            preStop:
              sleep:
                seconds: 10
          volumeMounts:
            {{- include "ctrserve.modelsMount" . | nindent 12 }}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- include "ctrserve.tlsMount" . | nindent 12 }}
            {{- with include "ctrserve.storeTlsMount" . }}{{ nindent 12 . }}{{ end }}
      volumes:
        {{- include "ctrserve.modelsVolume" . | nindent 8 }}
        - name: tmp
          emptyDir: {}
        {{- with .Values.access.tlsSecret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- with include "ctrserve.storeTlsVolume" . }}{{ nindent 8 . }}{{ end }}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: {{ include "ctrserve.text" .Values.sharedMemory | quote }}
      {{- with .Values.topologySpread }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ toYaml . | indent 10 | trim }}
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "ctrserve.serverSelector" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      {{- $tolerations := .Values.tolerations }}
      {{- if $gpu }}
      {{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
      {{- end }}
      {{- with $tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
