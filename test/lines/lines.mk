.PHONY: lines

# LINESFLAGS=-files lists files instead of packages, and -C DIR counts another checkout.
lines:
	@go run ./test/lines $(LINESFLAGS)
