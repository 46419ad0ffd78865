// Package e2e tests the real binaries on the real kernel, in a world with no
// uplink. Each test has a supervisor of its own; see package harness.
package e2e

import (
	"testing"

	// With the binaries' packages among the test's own, go test fetches their
	// modules before the world cuts the network off, and does not answer from
	// its cache when they have changed.
	_ "github.com/cordon/cordon/internal/cli"
	_ "github.com/cordon/cordon/internal/daemon"
	"github.com/cordon/cordon/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }
