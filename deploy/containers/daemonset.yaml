# One supervisor on each node, for the Pods that mount its socket, as client.yaml does.
# docs/containers.md explains it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cordon-node
data:
  config.yaml: |
    # Clients share no files with the supervisor. They use images and the file calls.
    shared_roots: []
    # Root of a client's container is not this one's root.
    admins: []
    # The container's limit has room for three callers at their quotas.
    defaults: {memory: 1GiB}
    per_caller: {sandboxes: 64, memory: 4GiB, helper_memory: 512MiB, buffers: 128MiB}
    # Traffic leaves from this Pod, whatever a client's NetworkPolicy says.
    network:
      ceiling: {private: [], loopback_ports: [], brokers: []}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cordon
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: cordon}
  # Replacing a Pod ends its node's sandboxes, so you choose when.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cordon}
    spec:
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux}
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
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 16Gi}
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
            - {name: state, mountPath: /var/lib}
            - {name: config, mountPath: /etc/cordon, readOnly: true}
      volumes:
        - {name: socket, hostPath: {path: /run/cordon-node, type: DirectoryOrCreate}}
        # On the node, so that images outlast the Pod.
        - {name: state, hostPath: {path: /var/lib/cordon-node, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: cordon-node}}
