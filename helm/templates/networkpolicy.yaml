{{- if .Values.networkPolicy.enabled }}
{{- /* The release's own pods are always in the lists, since an empty list would let everyone in. */}}
{{- $own := dict "podSelector" (dict "matchLabels" (include "ctrserve.releaseSelector" . | fromYaml)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "ctrserve.name" . }}
  labels: {{- include "ctrserve.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ctrserve.serverSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}, {port: grpc}]
      from: {{- append .Values.networkPolicy.clients $own | toYaml | nindent 8 }}
    - ports: [{port: metrics}]
      from: {{- append .Values.networkPolicy.scrapers $own | toYaml | nindent 8 }}
{{- end }}
