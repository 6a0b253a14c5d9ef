{{/* The API key and TLS, from Secrets. Each part is empty unless its Secret is named. */}}

{{- define "ctrserve.apiKeyEnv" -}}
{{- with .Values.access.apiKeySecret -}}
- name: CTRSERVE_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: api-key}
{{- end -}}
{{- end }}

{{- define "ctrserve.tlsMount" -}}
{{- if .Values.access.tlsSecret -}}
- {name: tls, mountPath: /tls, readOnly: true}
{{- end -}}
{{- end }}

{{- define "ctrserve.callerEnv" -}}
{{ include "ctrserve.noGpu" . }}
{{ include "ctrserve.apiKeyEnv" . }}
{{- if .Values.access.tlsSecret }}
- name: CTRSERVE_TLS_CA
  value: /tls/ca.crt
{{- end }}
{{- end }}

{{/* A caller's TLS volume, which has the issuer's certificate and not the private key. */}}
{{- define "ctrserve.callerTlsVolume" -}}
{{- with .Values.access.tlsSecret -}}
- name: tls
  secret:
    secretName: {{ quote . }}
    items: [{key: ca.crt, path: ca.crt}]
{{- end -}}
{{- end }}
