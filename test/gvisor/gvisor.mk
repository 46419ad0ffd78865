# gVisor's program, and the tests that need it; the Makefile includes this.

.PHONY: runsc install-runsc test-gvisor test-docker

runsc:
	@test/gvisor/build-runsc '$(TOOLS)'

install-runsc: runsc
	scripts/as-root install -D -t /usr/local/bin/gvisor-bin '$(TOOLS)'/gvisor-bin/*
	scripts/as-root install -t /usr/local/bin '$(TOOLS)/runsc'

WITH_RUNSC = CORDON_TEST_RUNSC='$(TOOLS)/runsc'

# $(call e2e-tests,NAMES) is a pattern for the tests in those files of test/e2e.
e2e-tests = $(call tests-in,$(patsubst %,test/e2e/%_test.go,$(1)))

GVISOR_OWN := gvisor gvisor_spares gvisor_guest memory
# These files are wholly about a workspace that is written in place, or about spares. Elsewhere a
# test that cannot hold under gVisor skips, for one of the reasons in test/harness/gvisor.go.
NATIVE_ONLY := guard* git_sync git_sync_worktrees git_differential undo spares
GVISOR_SHARED = $(if $(filter all,$(GVISOR)),-timeout 1h -skip $(call e2e-tests,$(GVISOR_OWN) gvisor_docker $(NATIVE_ONLY)),\
	-run $(call e2e-tests,kept mainjob publish secret_streams streams))

# gVisor needs the supervisor's binary to be static, so these have no race detector.
test-gvisor test-docker: RACE :=

# GVISOR=all runs all of test/e2e under gVisor, and not only a few of its files.
test-gvisor: test-bin runsc remote-sdks
	export $(WITH_RUNSC); $(GO_TEST) -tags remote -run UnderGVisor ./test/remote $(TESTFLAGS)
	export $(WITH_RUNSC); $(GO_TEST) -run $(call e2e-tests,$(GVISOR_OWN)) ./test/e2e $(TESTFLAGS)
	export $(WITH_RUNSC) CORDON_TEST_ISOLATION=gvisor; $(GO_TEST) $(GVISOR_SHARED) ./test/e2e $(TESTFLAGS)
	go build -tags faults -o '$(TEST_BIN)-faults/' ./cmd/...
	export $(WITH_RUNSC); $(subst $(TEST_BIN),$(TEST_BIN)-faults,$(GO_TEST)) -tags faults -run UnderGVisorAKill ./test/e2e $(TESTFLAGS)

# It downloads a minimal Debian and Docker's packages.
test-docker: test-bin runsc
	@scripts/need docker
	scripts/as-root test/gvisor/fetch-docker .cache/docker
	export $(WITH_RUNSC) CORDON_TEST_DOCKER='$(CURDIR)/.cache/docker/docker.tar'; \
		$(GO_TEST) -run $(call e2e-tests,gvisor_docker) ./test/e2e $(TESTFLAGS)
