# The container image and its tests; the Makefile includes this.

IMAGE ?= localhost/cordon
# Root's podman, since the supervisor cannot run in a rootless container. ENGINE=docker names another.
ENGINE ?= scripts/as-root podman

KUBERNETES := $(CURDIR)/.cache/kubernetes

.PHONY: image kubernetes test-containers test-containers-vm

# The runsc that goes in the image. RUNSC= leaves it out.
RUNSC ?= $(TOOLS)/runsc

image: $(if $(filter $(TOOLS)/runsc,$(RUNSC)),runsc)
	@scripts/need image $(filter podman,$(ENGINE))
	RUNSC='$(RUNSC)' scripts/image '$(IMAGE)' $(ENGINE)

# Debian has no kube-apiserver. Without micromamba, the test looks on PATH.
kubernetes:
	@mkdir -p .cache; exec 9>.cache/kubernetes.lock; flock 9; \
	if [[ -x '$(KUBERNETES)/bin/kube-apiserver' && -x '$(KUBERNETES)/bin/helm' ]]; then :; \
	elif command -v micromamba >/dev/null; then \
		rm -rf '$(KUBERNETES)'; \
		micromamba create --quiet --yes --prefix '$(KUBERNETES)' --override-channels --channel conda-forge \
			'kubernetes-server>=1.30' kubernetes-client kubernetes-helm etcd; \
	else \
		echo 'To validate the manifests, install micromamba, or put kube-apiserver, kubectl, helm and etcd on PATH.' >&2; \
	fi

CONTAINER_TEST = umask 022; PATH='$(KUBERNETES)/bin':"$$PATH" CGO_ENABLED=0 CORDON_TEST_BIN='$(CURDIR)/bin' \
	go test -trimpath -tags containers -count=1
ENCLOSE := $(CURDIR)/test/containers/enclose

test-containers: build kubernetes
	@scripts/need image podman containers
	$(CONTAINER_TEST) -exec "'$(PRIVILEGED)' '$(ENCLOSE)'" ./test/containers $(TESTFLAGS)

# On cgroup v2, where podman would take too long under emulation.
test-containers-vm: build
	@scripts/need vm runc
	$(CONTAINER_TEST) -exec "'$(CURDIR)/test/vm/run' '$(ENCLOSE)'" -run Runc ./test/containers $(TESTFLAGS)
