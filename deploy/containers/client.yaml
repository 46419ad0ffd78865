# An unprivileged client of the supervisor that daemonset.yaml puts on its node.
apiVersion: v1
kind: Pod
metadata:
  name: cordon-client
spec:
  automountServiceAccountToken: false
  containers:
    - name: agent
      image: localhost/agent
      imagePullPolicy: IfNotPresent
      securityContext:
        runAsNonRoot: true
        # The supervisor tells callers apart by uid alone: give each tenant its own.
        runAsUser: 2001
        runAsGroup: 1000
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        seccompProfile: {type: RuntimeDefault}
        capabilities:
          drop: [ALL]
      volumeMounts:
        # The directory, since each supervisor makes a new socket in it.
        - {name: socket, mountPath: /run/cordon, readOnly: true}
  volumes:
    - {name: socket, hostPath: {path: /run/cordon-node, type: Directory}}
