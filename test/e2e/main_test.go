// Package e2e tests the real binaries on the real kernel, in a world with no
// uplink. Each test has a world and a supervisor of its own; see package harness.
package e2e

import (
	"testing"

	// With the binaries' packages among the test's own, go test fetches their
	// modules before the world cuts the network off, and does not answer from
	// its cache when they have changed.
	_ "github.com/cordon/cordon/internal/cli"
	_ "github.com/cordon/cordon/internal/cli/mcpserver"
	_ "github.com/cordon/cordon/internal/daemon"
	"github.com/cordon/cordon/test/harness"
)

func TestMain(m *testing.M) {
	harness.MainIsolated(m,
		// These must act before a timer of the supervisor's fires, in a second or so.
		"TestATimeoutHoldsWithNoSupervisorAndUnderTheNext",
		"TestDeadlinesRunOnWithoutASupervisor",
		"TestIdleTimeStartsWhenTheLastCommandEnds",
		"TestMaxAgeEndsASandboxThatIsBusy",
		"TestTheCommandOfAClientThatStaysAwayIsKilledAndOneThatReturnsIsNot",
		"TestTimeoutKillsTheWholeTreeAndNoOtherCommand",
		"TestTimeoutsAndTeardownReachAPausedWorkload",
		// These measure a rate.
		"TestCPULimitBoundsTheShareOfABusyLoop",
		"TestEgressFloodIsFoldedIntoExactCounts",
		"TestTopShowsUseTrafficAndRefusalsOfTheCallersOwnSandboxes",
		// Another test's sync would write out the file that this one keeps dirty.
		"TestCowRunDoesNotSyncTheStateFilesystem",
	)
}
