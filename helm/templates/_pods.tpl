{{/* What every pod of the release has. */}}
{{- define "ctrserve.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* What every container has. Each also mounts `tmp`, where the image keeps its caches. */}}
{{- define "ctrserve.container" -}}
{{- $repository := required "set image.repository to the image that you built from the Dockerfile" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ quote .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* The variable that keeps GPUs from a container. The image asks NVIDIA's runtime for every GPU on the node unless told otherwise. */}}
{{- define "ctrserve.noGpu" -}}
- name: NVIDIA_VISIBLE_DEVICES
  value: void
{{- end }}

{{/* A container that scores a row on each model through the Service, once that has a ready pod. */}}
{{- define "ctrserve.smokeContainer" -}}
{{- $name := include "ctrserve.name" .root -}}
- name: score
  {{- include "ctrserve.container" .root | nindent 2 }}
  command: [python3, -m, serving.deploy.smoke]
  args:
    - --http={{ $name }}:8000
    - --grpc={{ $name }}:8001
    - --wait={{ int .waitSeconds }}
  env: {{- include "ctrserve.callerEnv" .root | nindent 4 }}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: 1, memory: 256Mi}
  volumeMounts:
    - {name: tmp, mountPath: /tmp}
    {{- include "ctrserve.tlsMount" .root | nindent 4 }}
{{- end }}
