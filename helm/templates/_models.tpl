{{/* The repository at /models: a volume, its mount and, for S3, the init container that fills it. */}}

{{- define "ctrserve.modelsVolume" -}}
{{- $models := .Values.models -}}
{{- if eq (empty $models.pvc.claimName) (empty $models.s3.url) -}}
{{- fail "set exactly one of models.pvc.claimName and models.s3.url" -}}
{{- end -}}
- name: models
  {{- if $models.s3.url }}
  emptyDir: {}
  {{- else }}
  persistentVolumeClaim:
    claimName: {{ quote $models.pvc.claimName }}
    readOnly: true
  {{- end }}
{{- end }}

{{- define "ctrserve.modelsMount" -}}
- name: models
  mountPath: /models
  readOnly: true
  {{- if and .Values.models.pvc.claimName .Values.models.pvc.subPath }}
  subPath: {{ quote .Values.models.pvc.subPath }}
  {{- end }}
{{- end }}

{{- define "ctrserve.fetchContainer" -}}
{{- $s3 := .Values.models.s3 -}}
- name: fetch
  {{- include "ctrserve.container" . | nindent 2 }}
  command: [python3, -m, serving.deploy.fetch]
  args:
    - {{ include "ctrserve.argument" $s3.url }}
    - /models
    {{- with $s3.endpoint }}
    - {{ include "ctrserve.argument" (printf "--endpoint=%s" .) }}
    {{- end }}
  env:
    {{- include "ctrserve.noGpu" . | nindent 4 }}
    {{- with .Values.extraEnv }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with $s3.secretName }}
  envFrom:
    - secretRef:
        name: {{ quote . }}
  {{- end }}
  {{- /* The server's own, which adds nothing to what the pod reserves. */}}
  {{- $resources := dict "requests" (pick .Values.resources.requests "cpu" "memory") "limits" (pick .Values.resources.limits "cpu" "memory") }}
  {{- with $s3.diskSize }}{{ $_ := set $resources.requests "ephemeral-storage" . }}{{ end }}
  resources: {{- toYaml $resources | nindent 4 }}
  volumeMounts:
    - {name: models, mountPath: /models}
    - {name: tmp, mountPath: /tmp}
{{- end }}
