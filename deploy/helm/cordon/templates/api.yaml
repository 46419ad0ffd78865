{{- if eq (empty .Values.tls.secret) (not .Values.tls.behindProxy) }}
{{- fail "API keys must not cross a network in the clear: set either tls.secret, or tls.behindProxy if a proxy ends TLS" }}
{{- end }}
{{- $stopDelay := 5 }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- include "cordon.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "cordon.labels" . | nindent 6 }}
      app.kubernetes.io/component: api
  # One node at a time, and its old Pod serves until the new one is ready.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  template:
    metadata:
      labels:
        {{- include "cordon.labels" . | nindent 8 }}
        app.kubernetes.io/component: api
      annotations:
        checksum/supervisor-config: {{ toYaml .Values.supervisor.config | sha256sum }}
    spec:
      {{- include "cordon.placement" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-api
      terminationGracePeriodSeconds: {{ add $stopDelay .Values.api.stopGraceSeconds 5 }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # If the new supervisor does not start, the old one returns, this fails, and the upgrade stops at this node.
        - name: install
          {{- include "cordon.image" . | nindent 10 }}
          command: [supervisor, install, /releases, /etc/cordon/config.yaml]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson .Values.api.resources }}
          volumeMounts:
            - {name: releases, mountPath: /releases}
            - {name: config, mountPath: /etc/cordon, readOnly: true}
      containers:
        - name: api
          {{- include "cordon.image" . | nindent 10 }}
          command: [cordon-api, serve]
          args:
            - --listen=:3000
            - --keys=/etc/cordon/keys/keys.yaml
            - {{ printf "--base-image=%s" (required "set baseImage to the image that the template base stands for" .Values.baseImage) | quote }}
            {{- if .Values.tls.secret }}
            - --tls-cert=/etc/cordon/tls/tls.crt
            - --tls-key=/etc/cordon/tls/tls.key
            {{- else }}
            - --behind-tls-proxy
            {{- end }}
            {{- with .Values.domain }}
            - {{ printf "--domain=%s" . | quote }}
            {{- end }}
            {{- if .Values.api.metrics }}
            - --metrics=:9787
            {{- end }}
            - --stop-delay={{ $stopDelay }}s
            - --stop-grace={{ int .Values.api.stopGraceSeconds }}s
            - --fleet-node=$(NODE)
            - --fleet-service={{ .Release.Name }}-peers
            - --fleet-certs=/etc/cordon/peers
            - {{ printf "--fleet-registry=%s" (required "set registry.repository to where snapshots and templates are stored" .Values.registry.repository) | quote }}
            {{- range .Values.api.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SSL_CERT_DIR, value: /etc/cordon/ca}
            - {name: DOCKER_CONFIG, value: /etc/cordon/registry}
          ports:
            - {name: api, containerPort: 3000}
            - {name: peer, containerPort: 3001}
            {{- if .Values.api.metrics }}
            - {name: metrics, containerPort: 9787}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson .Values.api.resources }}
          readinessProbe:
            httpGet: {path: /ready, port: api, scheme: {{ if .Values.tls.secret }}HTTPS{{ else }}HTTP{{ end }}}
            periodSeconds: 2
            timeoutSeconds: 5
            # Kubernetes deletes a Pod that is not ready during an upgrade, which is when the supervisor restarts.
            failureThreshold: 60
          livenessProbe:
            tcpSocket: {port: api}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: socket, mountPath: /run/cordon, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: keys, mountPath: /etc/cordon/keys, readOnly: true}
            - {name: peers, mountPath: /etc/cordon/peers, readOnly: true}
            - {name: authorities, mountPath: /etc/cordon/ca, readOnly: true}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/cordon/tls, readOnly: true}
            {{- end }}
            {{- if .Values.registry.secret }}
            - {name: registry, mountPath: /etc/cordon/registry, readOnly: true}
            {{- end }}
      volumes:
        {{- include "cordon.volumes" . | nindent 8 }}
        - {name: config, configMap: {name: {{ .Release.Name }}-supervisor}}
        - {name: tmp, emptyDir: {}}
        - {name: keys, secret: {secretName: {{ quote .Values.keysSecret }}}}
        - {name: peers, secret: {secretName: {{ include "cordon.peersSecret" . | quote }}}}
        {{- with .Values.tls.secret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.registry.secret }}
        - {name: registry, secret: {secretName: {{ quote . }}, items: [{key: .dockerconfigjson, path: config.json}]}}
        {{- end }}
