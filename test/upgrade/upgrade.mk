# The upgrade from the last release; the Makefile includes this.

RELEASE := 410c5d0
RELEASED := $(CURDIR)/.cache/release-$(RELEASE)
# The release's clients beside this checkout's supervisor.
MIXED_BIN := $(CURDIR)/.cache/mixed-bin

.PHONY: test-upgrade

$(RELEASED)/built:
	@git cat-file -e '$(RELEASE)^{commit}' || { echo 'this clone lacks the release $(RELEASE); run git fetch --unshallow' >&2; exit 1; }
	rm -rf '$(@D)'
	umask 022; mkdir -p '$(@D)'; git archive $(RELEASE) | tar -x -C '$(@D)'
	$(MAKE) -C '$(@D)' build sdk-typescript sdk-python $(SDK_CACHE)/npm/registry
	touch '$@'

# The SDKs are checked by the release's own tests, which run the examples of its manual.
test-upgrade: test-bin $(RELEASED)/built
	@scripts/need sdk
	export CORDON_TEST_RELEASE='$(RELEASED)/bin'; $(GO_TEST) -tags upgrade ./test/upgrade $(TESTFLAGS)
	install -D -t '$(MIXED_BIN)' '$(TEST_BIN)/supervisor' '$(RELEASED)'/bin/{supctl,supctl-mcp}
	cd '$(RELEASED)'; umask 022; CORDON_TEST_BIN='$(MIXED_BIN)' \
		go test -count=1 -tags sdk -exec "'$(PRIVILEGED)'" -run '^Test(Python|TypeScript)$$' ./test/sdk $(TESTFLAGS)
