{{/* The repository at /models: a volume, its mount and, for S3, the containers that fill it. */}}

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

{{/* The init container that fills the volume before the server starts. */}}
{{- define "ctrserve.fetchContainer" -}}
- name: fetch
  {{- /* It has the server's resources, which adds nothing to what the pod reserves. */}}
  {{- $resources := dict "requests" (pick .Values.resources.requests "cpu" "memory") "limits" (pick .Values.resources.limits "cpu" "memory") }}
  {{- with .Values.models.s3.diskSize }}{{ $_ := set $resources.requests "ephemeral-storage" . }}{{ end }}
  resources: {{- toYaml $resources | nindent 4 }}
  {{- include "ctrserve.s3Copy" . | nindent 2 }}
    {{- if (.Values.store).url }}
    - --no-tables
    {{- end }}
{{- end }}

{{/* The init container of a Job that reads rows, which a server with a store does not copy. It copies one version of each of `models`. */}}
{{- define "ctrserve.fetchRowsContainer" -}}
- name: fetch
  {{- $resources := deepCopy .resources }}
  {{- with .root.Values.store.push.diskSize }}
  {{- $_ := set $resources "requests" (set ($resources.requests | default dict) "ephemeral-storage" .) }}
  {{- end }}
  resources: {{- toYaml $resources | nindent 4 }}
  {{- include "ctrserve.s3Copy" .root | nindent 2 }}
    - --keep=1
    {{- range .models }}
    - {{ include "ctrserve.argument" (printf "--only=%s" .) }}
    {{- end }}
{{- end }}

{{/* The sidecar that keeps the copy up to date. Through /tmp it learns which versions are being served, and keeps those. */}}
{{- define "ctrserve.followContainer" -}}
- name: follow
  restartPolicy: Always
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 512Mi}
  {{- include "ctrserve.s3Copy" . | nindent 2 }}
    - --every={{ int .Values.models.s3.pollSeconds }}
    {{- if (.Values.store).url }}
    - --no-tables
    {{- end }}
{{- end }}

{{/* What those three containers share. It ends within `args`, so that each can add its own. */}}
{{- define "ctrserve.s3Copy" -}}
{{- $s3 := .Values.models.s3 -}}
{{ include "ctrserve.container" . }}
env:
  {{- include "ctrserve.noGpu" . | nindent 2 }}
  {{- with .Values.extraEnv }}{{ toYaml . | nindent 2 }}{{ end }}
{{- with $s3.secretName }}
envFrom:
  - secretRef:
      name: {{ quote . }}
{{- end }}
volumeMounts:
  - {name: models, mountPath: /models}
  - {name: tmp, mountPath: /tmp}
command: [python3, -m, serving.deploy.fetch]
args:
  - {{ include "ctrserve.argument" $s3.url }}
  - /models
  {{- with $s3.endpoint }}
  - {{ include "ctrserve.argument" (printf "--endpoint=%s" .) }}
  {{- end }}
{{- end }}
