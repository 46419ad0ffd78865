{{- if not .Values.peers.secret }}
{{- $name := include "cordon.peersSecret" . }}
# The certificate by which nodes know each other. Its authority's key is not kept, so it signs no other.
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  labels: {{- include "cordon.labels" . | nindent 4 }}
data:
  {{- with lookup "v1" "Secret" .Release.Namespace $name }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $authority := genCA "Cordon nodes" 3650 }}
  {{- $pair := genSignedCert "Cordon node" nil (list "*.peers.cordon.internal") 3650 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $pair.Cert }}
  tls.key: {{ b64enc $pair.Key }}
  {{- end }}
{{- end }}
