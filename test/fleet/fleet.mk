# The fleet's tests; the Makefile includes this.

.PHONY: test-fleet test-fleet-vm bench-fleet

FLEET_TEST = export PATH='$(KUBERNETES)/bin:$(CURDIR)/.cache/containerd/usr/bin':"$$PATH"; $(GO_TEST) -tags fleet ./test/fleet

test-fleet test-fleet-vm bench-fleet: RACE :=

test-fleet: test-bin remote-sdks kubernetes
	$(FLEET_TEST) -skip UnderAKubelet $(TESTFLAGS)

test-fleet-vm: test-bin remote-sdks kubernetes runsc
	@scripts/need vm runc kubelet
	rm -rf .cache/image-root
	RUNSC='$(TOOLS)/runsc' scripts/image-root .cache/image-root
	$(FLEET_TEST) -timeout 45m -run UnderAKubelet $(TESTFLAGS)

bench-fleet: test-bin remote-sdks kubernetes
	export CORDON_TEST_WORLDS=1; $(FLEET_TEST) -run '^$$' -bench . -benchtime 1x -v $(TESTFLAGS)
