{{/*
The remote row store. `(.Values.store).url` has parentheses so that it also works under
--reuse-values from a release that has no `store` at all. No message here may repeat a value, which
could hold a password.
*/}}

{{- define "ctrserve.checkStore" -}}
{{- $store := .Values.store | default dict -}}
{{- $advice := "put the password in a Secret, and name that in store.passwordSecret" -}}
{{- range concat .Values.extraArgs (($store.push).extraArgs | default list) -}}
{{- if regexMatch "^--store(=|$)" . }}{{ fail "set store.url instead of --store in extraArgs" }}{{ end -}}
{{- end -}}
{{- range .Values.extraEnv -}}
{{- $name := toString .name -}}
{{- if eq $name "CTRSERVE_STORE" }}{{ fail "set store.url instead of CTRSERVE_STORE in extraEnv" }}{{ end -}}
{{- if and (eq $name "CTRSERVE_STORE_PASSWORD") .value }}{{ fail (printf "extraEnv holds the store's password: %s" $advice) }}{{ end -}}
{{- end -}}
{{- if $store.url -}}
{{- if regexMatch "(?is):.*@|[?&]password=" (regexReplaceAll "^[A-Za-z]+://" $store.url "") -}}
{{- fail (printf "store.url holds a password: %s" $advice) -}}
{{- end -}}
{{- $node := "([A-Za-z0-9._-]+|\\[[0-9A-Fa-f:.]+\\])(:[0-9]{1,5})?" -}}
{{- $option := "ssl_(ca_certs|certfile|keyfile|check_hostname)=[^&#\\s]+" -}}
{{- if not (regexMatch (printf "^(valkey|redis)s?://([^:@/?#\\s]+@)?%s(,%s)*(/[0-9]{0,5})?(\\?%s(&%s)*)?$" $node $node $option $option) $store.url) -}}
{{- fail "store.url must be valkey://[USER@]HOST:PORT[,HOST:PORT...], or valkeys://... for TLS, with no options but ssl_ca_certs, ssl_certfile, ssl_keyfile and ssl_check_hostname" -}}
{{- end -}}
{{- if and (contains "@" $store.url) (not $store.passwordSecret) -}}
{{- fail (printf "with no other password, the word before the @ in store.url is read as one: %s" $advice) -}}
{{- end -}}
{{- if and (or $store.tlsSecret (contains "?" $store.url)) (not (regexMatch "^(valkey|redis)s:" $store.url)) -}}
{{- fail "store.tlsSecret and ssl_ options need a TLS address: begin store.url with valkeys://" -}}
{{- end -}}
{{- if and $store.tlsSecret (regexMatch "[?&]ssl_(ca_certs|certfile|keyfile)=" $store.url) -}}
{{- fail "store.tlsSecret provides the certificates: take their paths out of store.url" -}}
{{- end -}}
{{- if and $store.clientCertificate (not $store.tlsSecret) -}}
{{- fail "store.clientCertificate needs store.tlsSecret" -}}
{{- end -}}
{{- else -}}
{{- range list "passwordSecret" "tlsSecret" "clientCertificate" -}}
{{- if get $store . }}{{ fail (printf "store.%s needs store.url" .) }}{{ end -}}
{{- end -}}
{{- if ($store.push).enabled }}{{ fail "store.push.enabled needs store.url" }}{{ end -}}
{{- end -}}
{{- end }}

{{/* The --store argument: the address, with the paths of the Secret's certificates. */}}
{{- define "ctrserve.storeArgument" -}}
{{- $store := .Values.store -}}
{{- $url := $store.url -}}
{{- if $store.tlsSecret -}}
{{- $url = printf "%s%sssl_ca_certs=/store-tls/ca.crt" $url (contains "?" $url | ternary "&" "?") -}}
{{- end -}}
{{- if $store.clientCertificate -}}
{{- $url = printf "%s&ssl_certfile=/store-tls/tls.crt&ssl_keyfile=/store-tls/tls.key" $url -}}
{{- end -}}
{{ include "ctrserve.argument" (printf "--store=%s" $url) }}
{{- end }}

{{- define "ctrserve.storePasswordEnv" -}}
{{- with (.Values.store).passwordSecret -}}
- name: CTRSERVE_STORE_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.store.passwordKey }}}
{{- end -}}
{{- end }}

{{- define "ctrserve.storeTlsMount" -}}
{{- if (.Values.store).tlsSecret -}}
- {name: store-tls, mountPath: /store-tls, readOnly: true}
{{- end -}}
{{- end }}

{{/* The volume of the store's certificates. It has only the keys in use, since the Secret may be the store's own, with its private key. */}}
{{- define "ctrserve.storeTlsVolume" -}}
{{- with (.Values.store).tlsSecret -}}
- name: store-tls
  secret:
    secretName: {{ quote . }}
    items:
      - {key: ca.crt, path: ca.crt}
      {{- if $.Values.store.clientCertificate }}
      - {key: tls.crt, path: tls.crt}
      - {key: tls.key, path: tls.key}
      {{- end }}
{{- end -}}
{{- end }}

{{/* The longest that a server may take to be ready: it waits for the store, and then loads. */}}
{{- define "ctrserve.startSeconds" -}}
{{ add .Values.probes.startupSeconds (empty (.Values.store).url | ternary 0 (.Values.store).waitSeconds) }}
{{- end }}

{{/* A container that pushes one path: the repository, a model or a version. */}}
{{- define "ctrserve.pushContainer" -}}
{{- $root := .root -}}
{{- $push := $root.Values.store.push -}}
- name: {{ .name }}
  {{- include "ctrserve.container" $root | nindent 2 }}
  command: [ctrserve, push]
  args:
    - {{ include "ctrserve.argument" (printf "/models/%s" .model | trimSuffix "/") }}
    - {{ include "ctrserve.storeArgument" $root }}
    {{- with $push.extraArgs }}{{ toYaml . | nindent 4 }}{{ end }}
  env:
    {{- include "ctrserve.noGpu" $root | nindent 4 }}
    {{- with include "ctrserve.storePasswordEnv" $root }}{{ nindent 4 . }}{{ end }}
    {{- with $root.Values.extraEnv }}{{ toYaml . | nindent 4 }}{{ end }}
  resources: {{- toYaml $push.resources | nindent 4 }}
  volumeMounts:
    {{- include "ctrserve.modelsMount" $root | nindent 4 }}
    - {name: tmp, mountPath: /tmp}
    {{- with include "ctrserve.storeTlsMount" $root }}{{ nindent 4 . }}{{ end }}
{{- end }}
