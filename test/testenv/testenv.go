// Package testenv tells tests what the machine offers and helps them wait.
//
// A test that lacks something it needs skips and says why. Under CI=true it
// fails instead, so that a green build cannot hide tests that never ran.
//
// The package runs with the privilege of the test that calls it.
package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"
)

// Patience is the timeout for anything that a test expects to happen. It leaves room
// for an emulated machine 15 times slower than a real one. Only a failing test waits
// that long.
const Patience = 60 * time.Second

// CI reports whether a missing prerequisite is a failure.
func CI() bool {
	return os.Getenv("CI") == "true"
}

// Unavailable ends a test that this machine cannot run: as a skip with the
// given reason, or under CI=true as a failure.
func Unavailable(t testing.TB, format string, args ...any) {
	t.Helper()
	reason := fmt.Sprintf(format, args...)
	if CI() {
		t.Fatalf("%s (CI=true forbids skipping)", reason)
	}
	t.Skip(reason)
}

// RunsElsewhere skips a test, even under CI=true, because another step of CI
// runs it. target is that step's make target.
func RunsElsewhere(t testing.TB, target, reason string) {
	t.Helper()
	t.Skip(reason + "; make " + target + " runs this test")
}

// Slow skips the test under -short. Call it in a test that takes over a second.
func Slow(t testing.TB) {
	t.Helper()
	if short() {
		RunsElsewhere(t, "test", "too slow for -short")
	}
}

// short is testing.Short, which panics in a program that go test did not build.
func short() bool { return testing.Testing() && testing.Short() }

// RequireRoot ends the test unless it runs as root. Under -short that is a skip
// even in CI, which runs make test-quick without root on purpose.
func RequireRoot(t testing.TB) {
	t.Helper()
	uid := os.Geteuid()
	if uid == 0 {
		return
	}
	reason := fmt.Sprintf("needs root, but runs as uid %d", uid)
	if short() {
		RunsElsewhere(t, "test", reason)
	}
	Unavailable(t, "%s", reason)
}

// RequireTool returns the path of the named program, and ends the test if it is
// not installed.
func RequireTool(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Unavailable(t, "needs the program %s: %v", name, err)
	}
	return path
}

// Eventually polls cond until it holds, and fails the test if that takes longer
// than Patience. what completes the phrase "waiting for".
func Eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	if !poll(Patience, cond) {
		t.Fatalf("gave up after %v waiting for %s", Patience, what)
	}
}

// poll reports whether cond came to hold within limit. The pause between calls grows,
// so that a quick condition is seen quickly and a slow one costs little processor
// time.
func poll(limit time.Duration, cond func() bool) bool {
	const longestPause = 50 * time.Millisecond
	deadline := time.Now().Add(limit)
	for pause := time.Millisecond; !cond(); pause = min(2*pause, longestPause) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}
