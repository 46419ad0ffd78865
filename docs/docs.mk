# The generated pages of the manual; the Makefile includes this.

.PHONY: docs

# Rewrites docs/generated from the commands' help and the comments in proto/.
# Without -update, as in make test, the same tests fail if a page is stale.
docs:
	go test -count=1 -run 'Pages?(Is|Are)Current' ./cmd/cordon-api ./cmd/supctl ./cmd/supervisor ./test/reference -update
