{{/* The base of every object's name. It is valid for a Service, and fits in 63 characters with any suffix. */}}
{{- define "ctrserve.name" -}}
{{- $name := .Release.Name -}}
{{- if not (contains "ctrserve" $name) }}{{ $name = printf "%s-ctrserve" $name }}{{ end -}}
{{- if or (gt (len $name) 48) (not (regexMatch "^[a-z][a-z0-9-]*$" $name)) -}}
{{- $name = printf "ctrserve-%s-%s" (replace "." "-" .Release.Name | trunc 30) (sha256sum .Release.Name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* The labels that select every pod of the release. */}}
{{- define "ctrserve.releaseSelector" -}}
app.kubernetes.io/name: ctrserve
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "ctrserve.serverSelector" -}}
{{ include "ctrserve.releaseSelector" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "ctrserve.labels" -}}
{{ include "ctrserve.releaseSelector" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ quote .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{- define "ctrserve.monitoringLabels" -}}
{{ merge (include "ctrserve.labels" . | fromYaml) .Values.monitoring.labels | toYaml }}
{{- end }}

{{/* A user's text as a container argument, in which Kubernetes would expand $(NAME). */}}
{{- define "ctrserve.argument" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{/* A value as text, even if it is a large number, which Helm would print as 1e+09. */}}
{{- define "ctrserve.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else if not (kindIs "invalid" .) }}{{ toJson . }}{{ end }}
{{- end }}
