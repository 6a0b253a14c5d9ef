{{/* A Kubernetes quantity or a cache size as a plain number: 500m is 0.5, and 1KiB is 1024. */}}
{{- define "ctrserve.number" -}}
{{- $text := include "ctrserve.text" . -}}
{{- $digits := regexFind "^[0-9.]+" $text -}}
{{- $unit := trimPrefix $digits $text | trimSuffix "B" -}}
{{- $scales := dict "m" 0.001 "" 1 "k" 1e3 "K" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- mulf $digits (get $scales $unit) -}}
{{- end }}

{{/* The instances of one model in one pod. */}}
{{- define "ctrserve.instances" -}}
{{ mul .Values.instances (eq .Values.device "cuda" | ternary .Values.gpu.count 1) }}
{{- end }}

{{/* The threads of each instance. Without this, a pod that has no CPU limit would size itself by the node. */}}
{{- define "ctrserve.threads" -}}
{{- $cpu := .Values.resources.limits.cpu | default .Values.resources.requests.cpu -}}
{{ divf (include "ctrserve.number" $cpu) (include "ctrserve.instances" .) | floor | max 1 }}
{{- end }}

{{/* Refuses caches that exceed the memory limit. Only the server can count a share of the rows, or a second model. */}}
{{- define "ctrserve.checkCaches" -}}
{{- $bytes := 0.0 -}}
{{- $counted := list -}}
{{- $keys := eq .Values.device "cpu" | ternary (list "cache" "hostCache") (list "hostCache") -}}
{{- range $keys -}}
{{- $size := include "ctrserve.text" (index $.Values .) -}}
{{- if and $size (not (hasSuffix "%" $size)) -}}
{{- $counted = append $counted . -}}
{{- $bytes = addf $bytes (mulf (include "ctrserve.number" $size) (include "ctrserve.instances" $)) -}}
{{- end -}}
{{- end -}}
{{- $limit := .Values.resources.limits.memory -}}
{{- if ge $bytes (include "ctrserve.number" $limit | float64) -}}
{{- fail (printf "%s would take %.1f GiB of host memory over %s instance(s), which does not fit in resources.limits.memory (%s)" (join " and " $counted) (divf $bytes 1073741824) (include "ctrserve.instances" .) (include "ctrserve.text" $limit)) -}}
{{- end -}}
{{- end }}
