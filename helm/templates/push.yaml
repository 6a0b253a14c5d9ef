{{- if ((.Values.store).push).enabled }}
{{- $push := .Values.store.push }}
{{- $s3 := not (empty .Values.models.s3.url) }}
{{- $models := $push.models | default (list "") }}
{{- /* This is not a hook. Under --wait, a post-install hook would wait for pods that wait for it. */}}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so each revision of the release gets its own.
  name: {{ include "ctrserve.name" . }}-push-{{ .Release.Revision }}
  labels: {{- include "ctrserve.labels" . | nindent 4 }}
spec:
  backoffLimit: {{ int $push.retries }}
  podReplacementPolicy: Failed # a retry waits until the pod before it has ended
  template:
    metadata:
      labels:
        {{- include "ctrserve.releaseSelector" . | nindent 8 }}
        app.kubernetes.io/component: push
    spec:
      {{- include "ctrserve.pod" . | nindent 6 }}
      {{- /* A retry in the same pod keeps the copy from S3. One in a new pod keeps the failed log. */}}
      restartPolicy: {{ $s3 | ternary "OnFailure" "Never" }}
      {{- if or $s3 (initial $models) }}
      initContainers:
        {{- if $s3 }}
        {{- include "ctrserve.fetchRowsContainer" (dict "root" . "models" $push.models "resources" $push.resources) | nindent 8 }}
        {{- end }}
        {{- /* All pushes but the last are init containers, so that the models go one after another. */}}
        {{- range $index, $model := initial $models }}
        {{- include "ctrserve.pushContainer" (dict "root" $ "name" (printf "push-%d" (add1 $index)) "model" $model) | nindent 8 }}
        {{- end }}
      {{- end }}
      containers:
        {{- include "ctrserve.pushContainer" (dict "root" . "name" "push" "model" (last $models)) | nindent 8 }}
      volumes:
        {{- include "ctrserve.modelsVolume" . | nindent 8 }}
        - name: tmp
          emptyDir: {}
        {{- with include "ctrserve.storeTlsVolume" . }}{{ nindent 8 . }}{{ end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" }}
      {{- with get $push $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
{{- end }}
