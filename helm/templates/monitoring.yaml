{{- /* The two files have {{ }} of their own, so they are included as they are. */}}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "ctrserve.name" . }}
  labels: {{- include "ctrserve.monitoringLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "ctrserve.releaseSelector" . | nindent 6 }}
  endpoints:
    - {port: metrics, interval: 15s}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "ctrserve.name" . }}
  labels: {{- include "ctrserve.monitoringLabels" . | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | required "the chart lacks files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ctrserve.name" . }}-dashboard
  labels: {{- merge (include "ctrserve.monitoringLabels" . | fromYaml) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  ctrserve.json: {{ .Files.Get "files/dashboard.json" | required "the chart lacks files/dashboard.json" | toJson }}
{{- end }}
