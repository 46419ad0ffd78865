apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-supervisor
  labels: {{- include "cordon.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- toYaml .Values.supervisor.config | nindent 4 }}
---
# This Pod holds a node's sandboxes, which end with it. So an upgrade leaves it alone: it runs
# the supervisor and the config that the API's Pod installs.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-supervisor
  labels: {{- include "cordon.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "cordon.labels" . | nindent 6 }}
      app.kubernetes.io/component: supervisor
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels:
        {{- include "cordon.labels" . | nindent 8 }}
        app.kubernetes.io/component: supervisor
    spec:
      {{- include "cordon.placement" . | nindent 6 }}
      automountServiceAccountToken: false
      # To stop the sandboxes, and write their disks.
      terminationGracePeriodSeconds: 90
      containers:
        - name: supervisor
          {{- include "cordon.image" . | nindent 10 }}
          args: [--releases=/var/lib/releases, --state-dir=/var/lib/state/cordon, --socket-group=65532]
          env:
            - {name: SSL_CERT_DIR, value: /etc/cordon/ca}
          # Kubernetes has no other way to give a container loop devices.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          resources: {{ toJson .Values.supervisor.resources }}
          # There is no liveness probe, since a restart would end every sandbox.
          readinessProbe:
            exec: {command: [supctl, ls, -q]}
            timeoutSeconds: 10
          volumeMounts:
            - {name: socket, mountPath: /run/cordon}
            - {name: releases, mountPath: /var/lib/releases}
            - {name: state, mountPath: /var/lib/state}
            - {name: authorities, mountPath: /etc/cordon/ca, readOnly: true}
      volumes:
        {{- include "cordon.volumes" . | nindent 8 }}
        - name: state
          hostPath: {path: "{{ .Values.supervisor.hostPath }}/{{ .Release.Namespace }}/{{ .Release.Name }}/state", type: DirectoryOrCreate}
