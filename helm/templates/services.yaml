{{- $grpc := empty .Values.access.tlsSecret | ternary "kubernetes.io/h2c" "https" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ctrserve.name" . }}
  labels: {{- include "ctrserve.labels" . | nindent 4 }}
spec:
  selector: {{- include "ctrserve.serverSelector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: {{ quote $grpc }}}
---
# Its name resolves to every ready pod, so that a gRPC client can spread its calls over them.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ctrserve.name" . }}-pods
  labels: {{- include "ctrserve.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "ctrserve.serverSelector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: {{ quote $grpc }}}
    - {name: metrics, port: 8002, targetPort: metrics, appProtocol: http}
