apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "cordon.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "cordon.labels" . | nindent 4 }}
    app.kubernetes.io/component: api
  ports:
    - {name: api, port: {{ .Values.service.port | default (ternary 80 443 .Values.tls.behindProxy) }}, targetPort: api}
---
# Nodes find each other by this Service's endpoints. It selects the supervisors too, so that a
# node is known to be missing while it has no API server.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-peers
  labels: {{- include "cordon.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "cordon.labels" . | nindent 4 }}
  ports:
    - {name: peer, port: 3001, targetPort: peer}
