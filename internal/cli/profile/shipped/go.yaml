description: Go, with the module proxies that your go uses
toolchain: go
binary: go
companions: [gofmt]
detect: [go.mod, go.work]
probe: [go, version]
