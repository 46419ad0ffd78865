# cordon-api's tests, which use E2B's own SDKs; the Makefile includes this.

.PHONY: remote-sdks test-remote

remote-sdks:
	@scripts/need test typescript
	test/remote/install .cache/remote

test-remote: RACE :=
test-remote: test-bin remote-sdks
	$(GO_TEST) -tags remote ./test/remote $(TESTFLAGS)
