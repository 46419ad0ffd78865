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

# The code interpreter's recipe, on a Debian root with a local mirror. Building the template takes minutes.
.PHONY: test-interpreter
test-interpreter: RACE :=
test-interpreter: test-bin remote-sdks
	@scripts/need interpreter
	scripts/as-root test/debian/fetch .cache/interpreter --no-install-recommends \
		$$(sed -n '/aptInstall/,/\]/s/^ *"\(.*\)",$$/\1/p' deploy/templates/code-interpreter/build.mjs)
	$(GO_TEST) -tags remote,debian -run CodeInterpreter ./test/remote $(TESTFLAGS)
