# The supervisor as a sidecar beside an unprivileged agent. docs/containers.md explains it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cordon-sidecar
data:
  config.yaml: |
    # Paths in a request are the supervisor's. This is the one that both containers mount.
    shared_roots: [/work]
    # Root of another container is not this one's root.
    admins: []
    # Below the container's limit, so that a command is killed and not the container.
    defaults: {memory: 1GiB}
    per_caller: {memory: 3GiB, helper_memory: 512MiB, buffers: 128MiB}
    # No sandbox may ask for the cluster's addresses or the Pod's own ports.
    network:
      ceiling: {private: [], loopback_ports: []}
---
apiVersion: v1
kind: Pod
metadata:
  name: cordon
  annotations:
    # For podman, which does not read appArmorProfile.
    container.apparmor.security.beta.kubernetes.io/supervisor: unconfined
spec:
  automountServiceAccountToken: false
  containers:
    - name: supervisor
      image: localhost/cordon
      imagePullPolicy: IfNotPresent
      args: [--socket-group=1000, --config=/etc/cordon/config.yaml]
      securityContext:
        runAsUser: 0
        readOnlyRootFilesystem: true
        seccompProfile: {type: Unconfined}
        appArmorProfile: {type: Unconfined}
        capabilities:
          drop: [ALL]
          add: [CHOWN, DAC_OVERRIDE, FOWNER, KILL, NET_ADMIN, NET_BIND_SERVICE, NET_RAW, SETFCAP, SETGID, SETPCAP, SETUID, SYS_ADMIN, SYS_CHROOT, SYS_PTRACE]
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 4Gi}
      startupProbe:
        exec: {command: [supctl, doctor]}
        periodSeconds: 2
        timeoutSeconds: 30
        failureThreshold: 15
      readinessProbe:
        exec: {command: [supctl, ls, -q]}
        timeoutSeconds: 5
      # Patient, since a restart ends every sandbox.
      livenessProbe:
        exec: {command: [supctl, ls, -q]}
        periodSeconds: 30
        timeoutSeconds: 10
        failureThreshold: 4
      volumeMounts:
        - {name: socket, mountPath: /run/cordon}
        - {name: work, mountPath: /work}
        # An emptyDir is open to all, so the supervisor makes its own directory in it.
        - {name: state, mountPath: /var/lib}
        - {name: config, mountPath: /etc/cordon, readOnly: true}
    - name: agent
      image: localhost/agent
      imagePullPolicy: IfNotPresent
      workingDir: /work
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        seccompProfile: {type: RuntimeDefault}
        capabilities:
          drop: [ALL]
      volumeMounts:
        # Connecting works on a read-only mount; replacing the socket does not.
        - {name: socket, mountPath: /run/cordon, readOnly: true}
        - {name: work, mountPath: /work}
  volumes:
    - {name: socket, emptyDir: {}}
    - {name: work, emptyDir: {}}
    - {name: state, emptyDir: {}}
    - {name: config, configMap: {name: cordon-sidecar}}
