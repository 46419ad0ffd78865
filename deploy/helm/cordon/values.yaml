# docs/fleet.md explains these.

# Required. The image that `make image` builds, in a registry that the nodes can reach.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Required. The image that the template "base" stands for. It needs bash.
baseImage: ""

# The Secret whose keys.yaml has the API keys. A change needs no restart.
keysSecret: cordon-keys

# Required: one of these two.
tls:
  # A kubernetes.io/tls Secret for the Service. A renewal needs no restart.
  secret: ""
  # Or: a proxy ends TLS, and only it can reach the Service.
  behindProxy: false

# Serve each sandbox's ports at PORT-ID.DOMAIN, for which you have wildcard DNS.
domain: ""

service:
  type: ClusterIP
  # Default: 443, or 80 behind a proxy.
  port: null
  annotations: {}

registry:
  # Required. Snapshots and templates are stored beneath this REGISTRY/PATH. Nobody else may read or write there.
  repository: ""
  # A kubernetes.io/dockerconfigjson Secret with the login for it.
  secret: ""

# A ConfigMap whose ca.crt has further authorities to trust, such as the registry's.
caConfigMap: ""

peers:
  # A Secret with tls.crt, tls.key and ca.crt, for *.peers.cordon.internal as both a server and a client.
  # Default: the chart makes one at the first install. Give your own if you use `helm template`.
  secret: ""

api:
  # Further flags of `cordon-api serve`.
  args: []
  # How long a replaced API server goes on with its streams.
  stopGraceSeconds: 60
  metrics: false
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 2Gi}

supervisor:
  # The supervisor's config, of docs/supervisor.md. A change is rolled out as an upgrade is.
  config:
    gvisor: {required: true}
    # cordon-api names no path of the node's.
    shared_roots: []
    # All keys are one caller, so these say when a node is full.
    per_caller: {sandboxes: 500}
    network:
      # No sandbox reaches a private address in any case. Add the registry's here, if it has one.
      ceiling: {private: [], loopback_ports: [], brokers: []}
  # The sandboxes count against this container. Set no memory limit: Kubernetes would kill them all at once.
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  # Holds each node's images, disks and installed supervisors, in NAMESPACE/RELEASE beneath it.
  # It must allow programs to run, and support id-mapped mounts, as ext4 and XFS do.
  hostPath: /var/lib/cordon-fleet

nodeSelector: {kubernetes.io/os: linux}
tolerations: []
priorityClassName: ""
