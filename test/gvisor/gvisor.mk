# gVisor's program, and the tests that need it; the Makefile includes this.

.PHONY: runsc install-runsc test-gvisor test-docker

RUNSC_VERSION := v0.0.0-20260224225140-573d5e7127a8

# Builds the tested runsc in .tools, which takes some minutes.
runsc:
	$(call tool,gvisor.dev/gvisor/runsc,$(RUNSC_VERSION))

install-runsc: runsc
	scripts/as-root install -m 755 '$(TOOLS)/runsc' /usr/local/bin/runsc

WITH_RUNSC = CORDON_TEST_RUNSC='$(TOOLS)/runsc'

# $(call listed,FILE,PATTERN) is the first word of each line of a list that matches.
listed = $(shell awk '/$(2)/ { print $$1 }' test/gvisor/$(1))
GVISOR_FILES = $(patsubst %,test/e2e/%_test.go,$(call listed,tests,$(if $(filter all,$(GVISOR)),^[a-z],^[a-z_]* *ci$$)))
GVISOR_EXCEPTIONS = '^($(subst $() ,|,$(call listed,exceptions,^Test)))$$'

# gVisor needs the supervisor's binary to be static, so these have no race detector.
test-gvisor test-docker: RACE :=

# GVISOR=all runs every file of test/gvisor/tests.
test-gvisor: test-bin runsc remote-sdks
	export $(WITH_RUNSC); $(GO_TEST) -tags remote -run UnderGVisor ./test/remote $(TESTFLAGS)
	export $(WITH_RUNSC); $(GO_TEST) -run $(call tests-in,test/e2e/gvisor_test.go test/e2e/gvisor_guest_test.go test/e2e/memory_test.go) ./test/e2e $(TESTFLAGS)
	export $(WITH_RUNSC) CORDON_TEST_ISOLATION=gvisor; $(GO_TEST) -run $(call tests-in,$(GVISOR_FILES)) -skip $(GVISOR_EXCEPTIONS) ./test/e2e $(TESTFLAGS)

# It downloads a minimal Debian and Docker's packages.
test-docker: test-bin runsc
	@scripts/need docker
	scripts/as-root test/gvisor/fetch-docker .cache/docker
	export $(WITH_RUNSC) CORDON_TEST_DOCKER='$(CURDIR)/.cache/docker/docker.tar'; \
		$(GO_TEST) -run $(call tests-in,test/e2e/gvisor_docker_test.go) ./test/e2e $(TESTFLAGS)
