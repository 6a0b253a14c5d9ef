apiVersion: v1
kind: Pod
metadata:
  name: {{ include "ctrserve.name" . }}-test
  labels:
    {{- include "ctrserve.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation # kept afterwards, for --logs
spec:
  {{- include "ctrserve.pod" . | nindent 2 }}
  restartPolicy: Never
  containers: {{- include "ctrserve.smokeContainer" (dict "root" . "waitSeconds" 60) | nindent 4 }}
  volumes:
    - name: tmp
      emptyDir: {}
    {{- include "ctrserve.callerTlsVolume" . | nindent 4 }}
