# gVisor's program, and the tests that need it; the Makefile includes this.

.PHONY: runsc install-runsc

RUNSC_VERSION := v0.0.0-20260224225140-573d5e7127a8

# Builds the tested runsc in .tools, which takes some minutes.
runsc:
	$(call tool,gvisor.dev/gvisor/runsc,$(RUNSC_VERSION))

install-runsc: runsc
	scripts/as-root install -m 755 '$(TOOLS)/runsc' /usr/local/bin/runsc
