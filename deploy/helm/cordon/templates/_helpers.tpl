{{- define "cordon.labels" -}}
app.kubernetes.io/name: cordon
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "cordon.peersSecret" -}}
{{ .Values.peers.secret | default (printf "%s-peers" .Release.Name) }}
{{- end }}

{{/* The two Pods of a node must be on the same nodes. */}}
{{- define "cordon.placement" -}}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
enableServiceLinks: false
{{- end }}

{{- define "cordon.image" -}}
image: {{ required "set image to the one that `make image` builds, in your registry" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{/* What the two Pods of a node share. */}}
{{- define "cordon.volumes" -}}
- name: socket
  hostPath: {path: "/run/cordon-fleet/{{ .Release.Namespace }}/{{ .Release.Name }}", type: DirectoryOrCreate}
- name: releases
  hostPath: {path: "{{ .Values.supervisor.hostPath }}/{{ .Release.Namespace }}/{{ .Release.Name }}/releases", type: DirectoryOrCreate}
- name: authorities
  configMap: {name: {{ .Values.caConfigMap | default (printf "%s-ca" .Release.Name) | quote }}, optional: {{ not .Values.caConfigMap }}}
{{- end }}
