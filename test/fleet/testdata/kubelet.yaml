apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
# The VM is slow, and its disk is small.
runtimeRequestTimeout: 10m
evictionHard: {nodefs.available: 1Mi, imagefs.available: 1Mi, memory.available: 1Mi}
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
# How soon a changed Secret reaches a Pod.
syncFrequency: 15s
