{{- if .Values.loadTest.enabled }}
{{- $test := .Values.loadTest }}
{{- $name := include "ctrserve.name" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so each revision of the release gets its own.
  name: {{ $name }}-load-{{ .Release.Revision }}
  labels: {{- include "ctrserve.labels" . | nindent 4 }}
spec:
  backoffLimit: 0 # a missed target is a result
  template:
    metadata:
      labels:
        {{- include "ctrserve.releaseSelector" . | nindent 8 }}
        app.kubernetes.io/component: load-test
    spec:
      {{- include "ctrserve.pod" . | nindent 6 }}
      restartPolicy: Never
      initContainers:
        {{- if and $test.mountModels .Values.models.s3.url }}
        {{- if (.Values.store).url }}
        {{- include "ctrserve.fetchRowsContainer" (dict "root" . "models" (list $test.model) "resources" $test.resources) | nindent 8 }}
        {{- else }}
        {{- include "ctrserve.fetchContainer" . | nindent 8 }}
        {{- end }}
        {{- end }}
        {{- include "ctrserve.smokeContainer" (dict "root" . "waitSeconds" (include "ctrserve.startSeconds" .)) | nindent 8 }}
      containers:
        - name: load
          {{- include "ctrserve.container" . | nindent 10 }}
          command: [python3, -m, loadtests.capacity]
          args:
            - {{ include "ctrserve.argument" (printf "--model=%s" (required "set loadTest.model to the model to test" $test.model)) }}
            - --url={{ $name }}:{{ eq $test.protocol "http" | ternary 8000 8001 }}
            - --protocol={{ $test.protocol }}
            - --p99-ms={{ include "ctrserve.text" $test.p99Ms }}
            - --metrics={{ $name }}-pods:8002
            - --workers={{ int $test.workers }}
            - --out=/reports/{{ $name }}-{{ .Release.Revision }}
            {{- if $test.mountModels }}
            - --repository=/models
            {{- end }}
            {{- with $test.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env: {{- include "ctrserve.callerEnv" . | nindent 12 }}
          resources: {{- toYaml $test.resources | nindent 12 }}
          volumeMounts:
            {{- if $test.mountModels }}{{ include "ctrserve.modelsMount" . | nindent 12 }}{{ end }}
            - {name: tmp, mountPath: /tmp}
            - {name: reports, mountPath: /reports}
            {{- include "ctrserve.tlsMount" . | nindent 12 }}
      volumes:
        {{- if $test.mountModels }}{{ include "ctrserve.modelsVolume" . | nindent 8 }}{{ end }}
        - name: tmp
          emptyDir: {}
        {{- include "ctrserve.callerTlsVolume" . | nindent 8 }}
        - name: reports
          {{- if $test.reportClaimName }}
          persistentVolumeClaim:
            claimName: {{ quote $test.reportClaimName }}
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- end }}
