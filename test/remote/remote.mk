# cordon-api's tests, which use E2B's own SDKs; the Makefile includes this.

.PHONY: remote-sdks test-remote

remote-sdks:
	@scripts/need test typescript
	test/remote/install .cache/remote

test-remote: RACE :=
test-remote: test-bin remote-sdks
	$(GO_TEST) -tags remote ./test/remote $(TESTFLAGS)

.PHONY: bench-remote

# BENCHFLAGS='-sandboxes 50 -rounds 10' shortens it.
bench-remote: RACE :=
bench-remote: test-bin remote-sdks
	$(GO_TEST) -tags remote ./test/remote/bench -v -args $(BENCHFLAGS)
