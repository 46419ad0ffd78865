# The container image and its tests; the Makefile includes this.

IMAGE ?= localhost/cordon
# Root's podman, since the supervisor cannot run in a rootless container. ENGINE=docker names another.
ENGINE ?= scripts/as-root podman

KUBERNETES := $(CURDIR)/.cache/kubernetes

.PHONY: image test-containers test-containers-vm

image:
	@scripts/need image $(filter podman,$(ENGINE))
	scripts/image '$(IMAGE)' $(ENGINE)

# Debian has no kube-apiserver. Without micromamba, the test looks on PATH.
$(KUBERNETES)/bin/kube-apiserver:
	@if command -v micromamba >/dev/null; then \
		rm -rf '$(KUBERNETES)'; \
		micromamba create --quiet --yes --prefix '$(KUBERNETES)' --override-channels --channel conda-forge \
			'kubernetes-server>=1.30' kubernetes-client etcd; \
	else \
		echo 'To validate the manifests, install micromamba, or put kube-apiserver, kubectl and etcd on PATH.' >&2; \
	fi

CONTAINER_TEST = umask 022; PATH='$(KUBERNETES)/bin':"$$PATH" CGO_ENABLED=0 CORDON_TEST_BIN='$(CURDIR)/bin' \
	go test -trimpath -tags containers -count=1
ENCLOSE := $(CURDIR)/test/containers/enclose

test-containers: build $(KUBERNETES)/bin/kube-apiserver
	@scripts/need image podman containers
	$(CONTAINER_TEST) -exec "'$(PRIVILEGED)' '$(ENCLOSE)'" ./test/containers $(TESTFLAGS)

# On cgroup v2, where podman would take too long under emulation.
test-containers-vm: build
	@scripts/need vm runc
	$(CONTAINER_TEST) -exec "'$(CURDIR)/test/vm/run' '$(ENCLOSE)'" -run Runc ./test/containers $(TESTFLAGS)
