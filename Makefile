# docs/development.md describes the targets. Everything is built as the invoking
# user; only what has to run as root goes through sudo.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c

# PKGS and TESTFLAGS narrow a run: make test PKGS=./test/e2e TESTFLAGS='-run Broker -v'
PKGS ?= ./...
TESTFLAGS ?=
BENCHFLAGS ?=
# How long each fuzz target runs, and a pattern for their names.
FUZZTIME ?= 1m
FUZZ ?= .
# The race detector needs cgo. RACE= turns it off.
RACE ?= $(if $(shell command -v "$$(go env CC)"),-race)

# The same for every build that can have them, so that all share one cache.
export CGO_ENABLED := 0
export GOFLAGS := $(strip $(filter-out -trimpath,$(shell go env GOFLAGS)) -trimpath)

PRIVILEGED := $(CURDIR)/scripts/in-cgroup
TOOLS := $(CURDIR)/.tools
TEST_BIN = $(CURDIR)/.cache/test-bin$(RACE)
# The tests run their own binaries, and read their fixtures, as other users.
GO_TEST = umask 022; CGO_ENABLED=$(if $(RACE),1,0) CORDON_TEST_BIN='$(TEST_BIN)' \
	go test $(RACE) -count=1 -timeout $(if $(RACE),50m,20m) -exec "'$(PRIVILEGED)'"

# $(call tests-in,FILES) is a -run pattern for the tests in those files.
tests-in = '^($(shell sed -n 's/^func \(Test[A-Za-z0-9_]*\)[^A-Za-z0-9_].*/\1/p' $(1) </dev/null | paste -sd'|'))$$'

# $(call tool,PACKAGE,VERSION) installs a program unless that version is there.
tool = @go version -m '$(TOOLS)/$(notdir $(1))' 2>/dev/null | grep -P '^\tmod\t\S+\t\Q$(2)\E\t' >/dev/null || \
	{ echo 'installing $(notdir $(1)) $(2)'; GOBIN='$(TOOLS)' go install $(1)@$(2); }

.PHONY: build demo test test-quick test-newer-git test-race test-packages test-bin test-faults soak test-clients test-agents test-debian test-vm test-arm64 fuzz bench lint generate check-generated cross clean \
	buf golangci-lint protoc-plugins

include cmd/build.mk

demo: build
	@scripts/need demo
	CGO_ENABLED=0 go build -trimpath -o .cache/demo ./test/demo
	@CORDON_TEST_BIN='$(CURDIR)/bin' '$(PRIVILEGED)' .cache/demo

SRT_VERSION := 0.0.78
SRT := $(CURDIR)/.cache/srt-$(SRT_VERSION)

INSTALL_SRT = [[ -d '$(SRT)/node_modules' ]] || npm install --prefix '$(SRT)' --ignore-scripts --no-audit --no-fund --loglevel=error @anthropic-ai/sandbox-runtime@$(SRT_VERSION)

bench: build runsc
	@scripts/need bench
	umask 022; $(INSTALL_SRT)
	CGO_ENABLED=0 go build -trimpath -o .cache/bench ./test/bench
	@CORDON_TEST_BIN='$(CURDIR)/bin' $(WITH_RUNSC) '$(PRIVILEGED)' .cache/bench -srt '$(SRT)' $(BENCHFLAGS)

test: test-bin
	@scripts/newer-git
	$(GO_TEST) $(PKGS) $(TESTFLAGS)

# Needs no root and installs nothing. Root runs the tests as nobody. make lint runs go vet.
test-quick:
	go test -short -vet=off -count=1 -exec "'$(CURDIR)/scripts/as-nobody'" $(PKGS) $(TESTFLAGS)

# Some packages' tests have cases that only a git with reftable runs.
NEWER_GIT := $(CURDIR)/.cache/git

test-newer-git: test-packages
	@scripts/newer-git
	export PATH='$(NEWER_GIT)/in-place':"$$PATH"; \
		[[ $$(git init -h 2>&1 || true) == *ref-format* ]] || { echo 'this needs git 2.45' >&2; exit 1; }; \
		go test -count=1 $$(grep -rl --include '*_test.go' -e --ref-format ./internal | xargs dirname | sort -u) $(TESTFLAGS)

# The race detector makes the end-to-end tests three times as slow, so CI runs all
# of them without it, and with it these, which have the most going on at once.
RACE_E2E := $(patsubst %,test/e2e/%_test.go,mainjob streams lifecycle spares commands_restart egress_change route_usage secret_streams secret_login)

test-race: test-bin
	$(GO_TEST) $$(go list ./... | grep -v '/test/e2e$$')
	$(GO_TEST) -run $(call tests-in,$(RACE_E2E)) ./test/e2e

# A target of its own, so that RACE is decided after the compiler is installed.
test-packages:
	@scripts/need test

test-bin: test-packages
	CGO_ENABLED=$(if $(RACE),1,0) go build $(RACE) -o '$(TEST_BIN)/' ./cmd/...

# make test runs each target's seeds, and the failures kept in testdata/fuzz.
fuzz:
	@CGO_ENABLED=0 scripts/fuzz '$(FUZZTIME)' '$(FUZZ)' $(PKGS)

# These keep the processors busy with one world, and CI runs other steps beside them.
test-race test-faults test-clients: export CORDON_TEST_WORLDS ?= 1

# CI runs these beside the other end-to-end tests, so their binaries are kept apart.
test-remote test-interpreter test-gvisor test-docker test-fleet test-fleet-vm: TEST_BIN := $(CURDIR)/.cache/remote-bin

# The supervisor's fault points exist only under the build tag, so its binaries are kept apart.
test-faults: TEST_BIN := $(CURDIR)/.cache/fault-bin
test-faults: test-packages
	CGO_ENABLED=$(if $(RACE),1,0) go build $(RACE) -tags faults -o '$(TEST_BIN)/' ./cmd/...
	$(GO_TEST) -tags faults -run $(call tests-in,$(wildcard test/e2e/faults*_test.go)) ./test/e2e $(TESTFLAGS)

SOAKFLAGS ?= -cycles 20000 -clients 16 -kills 200 -job-every 10

soak: build runsc
	@scripts/need test
	umask 022; CGO_ENABLED=0 $(WITH_RUNSC) CORDON_TEST_BIN='$(CURDIR)/bin' \
		go test -count=1 -timeout 90m -exec "'$(PRIVILEGED)'" ./test/soak -v -args $(SOAKFLAGS)

PNPM_VERSION := 10.34.10
CLIENT_TESTS = $(shell grep -l '^//go:build clients' test/e2e/*_test.go)

test-clients: test-bin
	$(if $(CLIENT_TESTS),,$(error no test in test/e2e has the build tag clients))
	@scripts/need clients
	umask 022; [[ -d .cache/pnpm/node_modules ]] || npm install --prefix .cache/pnpm --ignore-scripts --no-audit --no-fund --loglevel=error pnpm@$(PNPM_VERSION)
	$(GO_TEST) -tags clients -run $(call tests-in,$(CLIENT_TESTS)) ./test/e2e $(TESTFLAGS)

# The vendors' own agents and SDKs, about 1.5 GB from npm.
test-agents: test-bin
	@scripts/need clients
	test/agents/install .cache/agents
	$(GO_TEST) -tags agents ./test/agents $(TESTFLAGS)

# Real packages in a Debian root, and CPython's test suite. It downloads Debian's packages, and CI does not run it.
test-debian: RACE :=
test-debian: test-bin
	@scripts/need debian
	scripts/as-root test/debian/fetch .cache/debian git openssh-client sudo redis-server postgresql
	$(GO_TEST) -tags debian ./test/debian $(TESTFLAGS)

test-nested: test-bin
	@scripts/need nested
	umask 022; $(INSTALL_SRT)
	test/agents/install .cache/agents
	$(GO_TEST) -tags nested -run $(call tests-in,test/e2e/nested_programs_test.go) ./test/e2e $(TESTFLAGS)

# What depends on the kernel's version or on the cgroup layout. VM=all runs everything.
VM_PKGS := ./internal/cgroup ./internal/netns ./internal/nft
VM_E2E := $(patsubst %,test/e2e/%_test.go,mainjob callers root limits lifetime cgroup_reach)
VM_MORE := CheckoutOfBranches|HeldFilesCanBeListed|NestedRepositorysToken|CAReachesARunningSandbox|SnapshotIsExact|OverlayOfTmpfs
VM_SECONDS := $(if $(filter all,$(VM)),14400,1500)
# The VM outlives the tests' own timeout, so that a test that hangs shows its stacks.
# It is too slow to run several worlds at once.
VM_TEST = umask 022; CGO_ENABLED=0 CORDON_TEST_WORLDS=1 CORDON_TEST_BIN='$(CURDIR)/bin' \
	go test -p 1 -count=1 -timeout $(VM_SECONDS)s -exec "'$(CURDIR)/test/vm/run' --timeout $$(($(VM_SECONDS) + 50))"

test-vm: build
ifeq ($(VM),all)
	@scripts/need vm test
	@scripts/newer-git
	$(VM_TEST) $(PKGS) $(TESTFLAGS)
else
	@scripts/need vm
	$(VM_TEST) $(VM_PKGS) $(TESTFLAGS)
	$(VM_TEST) -run $(call tests-in,$(VM_E2E))'|$(VM_MORE)' ./test/e2e $(TESTFLAGS)
endif

ARM64_E2E := $(patsubst %,test/e2e/%_test.go,mainjob)

test-arm64: cross
	@scripts/need vm arm64
	umask 022; GOARCH=arm64 CORDON_TEST_WORLDS=1 CORDON_TEST_BIN='$(CURDIR)/bin/arm64' \
		go test -count=1 -timeout 1500s -exec "'$(CURDIR)/test/vm/run' --arm64 --timeout 1550" -run $(call tests-in,$(ARM64_E2E)) ./test/e2e $(TESTFLAGS)

# ARCHES=amd64 narrows it, and VERSION=1.2.3 replaces what git says.
ARCHES ?= amd64 arm64

dist: nfpm
	scripts/dist '$(TOOLS)/nfpm' $(ARCHES)

# Side by side, since the VM keeps little more than one processor busy.
test-dist: dist build actionlint
	@scripts/need vm dist
	$(MAKE) --keep-going --jobs 2 --output-sync --old-file dist --old-file build --old-file actionlint test-install test-systemd

# The packages' contents, go install, and the page for CI jobs.
test-install: dist build actionlint
	@scripts/need dist
	'$(TOOLS)/actionlint' deploy/github-actions/*.yml
	go mod download
	umask 022; CGO_ENABLED=0 CORDON_TEST_BIN='$(CURDIR)/bin' go test -trimpath -tags dist -count=1 -exec "'$(PRIVILEGED)'" ./test/dist $(TESTFLAGS)

# The page for operators. VM=all adds an upgrade, a bad config and the .rpm.
test-systemd: dist
	@scripts/need vm dist
	CGO_ENABLED=0 go test -trimpath -tags dist -count=1 -timeout 30m $(if $(filter all,$(VM)),,-short) \
		-exec "'$(CURDIR)/test/vm/run' '$(CURDIR)/test/systemd/boot'" ./test/systemd $(TESTFLAGS)

nfpm:
	$(call tool,github.com/goreleaser/nfpm/v2/cmd/nfpm,v2.48.0)

actionlint:
	$(call tool,github.com/rhysd/actionlint/cmd/actionlint,v1.7.12)

.PHONY: dist test-dist test-install test-systemd nfpm actionlint

lint: buf golangci-lint check-generated
	go vet -tags agents,sdk,dist,manual,clients,faults,containers,upgrade,debian,nested,remote,fleet ./...
	'$(TOOLS)/golangci-lint' run ./...
	'$(TOOLS)/buf' lint
	'$(TOOLS)/buf' format --diff --exit-code
	go mod tidy -diff

generate: buf protoc-plugins
	PATH='$(TOOLS)':"$$PATH" '$(TOOLS)/buf' generate

check-generated: buf protoc-plugins
	PATH='$(TOOLS)':"$$PATH" '$(TOOLS)/buf' generate --output .cache/generated
	@diff -ru gen .cache/generated/gen || { echo 'gen/ is out of date; run make generate' >&2; exit 1; }

cross:
	GOARCH=arm64 go build -o bin/arm64/ ./cmd/...

BUF_VERSION := 1.75.0

# Its makers' build from npm saves minutes of compiling.
buf:
ifneq ($(shell command -v npm),)
	@[[ $$('$(TOOLS)/buf' --version 2>/dev/null) == $(BUF_VERSION) ]] || { echo 'installing buf $(BUF_VERSION)'; \
		npm install --prefix .cache/buf --ignore-scripts --no-audit --no-fund --loglevel=error @bufbuild/buf@$(BUF_VERSION) && \
		install -D .cache/buf/node_modules/@bufbuild/buf-*/bin/buf '$(TOOLS)/buf'; }
else
	$(call tool,github.com/bufbuild/buf/cmd/buf,v$(BUF_VERSION))
endif

golangci-lint:
	$(call tool,github.com/golangci/golangci-lint/v2/cmd/golangci-lint,v2.15.0)

protoc-plugins:
	$(call tool,google.golang.org/protobuf/cmd/protoc-gen-go,v1.36.12)
	$(call tool,google.golang.org/grpc/cmd/protoc-gen-go-grpc,v1.6.2)

include docs/docs.mk test/lines/lines.mk sdk/sdk.mk deploy/containers.mk test/upgrade/upgrade.mk test/gvisor/gvisor.mk test/remote/remote.mk test/fleet/fleet.mk

clean:
	rm -rf bin dist .cache .tools
