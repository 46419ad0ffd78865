package e2e

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// inMemory returns those of texts that are in a process's private, writable memory.
func inMemory(t *testing.T, pid int, texts ...string) (found []string) {
	t.Helper()
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	harness.Check(t, err)
	defer memory.Close()
	for line := range strings.Lines(harness.ReadFile(t, fmt.Sprintf("/proc/%d/maps", pid))) {
		var start, end int64
		var mode string
		// The race detector's shadow memory is far larger, and holds no text.
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &mode); err != nil || mode != "rw-p" || end-start > 128<<20 {
			continue
		}
		region := make([]byte, end-start)
		n, _ := memory.ReadAt(region, start) // it may have been unmapped since
		for _, text := range texts {
			if bytes.Contains(region[:n], []byte(text)) {
				found = append(found, text)
			}
		}
	}
	return found
}

func TestNoSecretOrVariableOutlastsItsSandbox(t *testing.T) {
	// The supervisor collects its garbage often and overwrites it, so what is found is still referred to.
	s, up := harness.Start(t, harness.Environment("GODEBUG=clobberfree=1", "GOGC=1")), routeServe(t, nil)
	const first, rotated, variable, commands, failed = "secret-at-the-launch", "secret-after-rotation", "value-of-the-sandbox", "value-of-one-command", "secret-of-a-failure"
	awaitGone := func(texts ...string) {
		t.Helper()
		var found []string
		defer func() {
			if len(found) > 0 {
				t.Logf("still in memory: %q", found)
			}
		}()
		testenv.Eventually(t, "the secrets to be dropped", func() bool {
			s.List("--all")
			found = inMemory(t, s.PID(), texts...)
			for _, text := range inMemory(t, s.Keeper(), texts...) {
				found = append(found, text+" in the keeper")
			}
			return len(found) == 0
		})
	}
	box := s.Env("KEY=" + first).Launch(append(up.flags(), "--env", "A="+variable)...)
	s.Env("KEY="+rotated).Supctl("rotate", box.ID, "api", "--env", "KEY").OK()
	box.Sh(routeStatus(routeURL), "--env", "B="+commands).WantOut("200")
	awaitGone(first)
	for _, pid := range []int{s.PID(), s.Keeper()} {
		if len(inMemory(t, pid, rotated)) == 0 || len(inMemory(t, pid, variable)) == 0 {
			t.Errorf("the search misses what process %d must hold", pid)
		}
	}
	box.Teardown()
	s.Env("KEY="+failed).Sh("true", append(up.flags(), "--env", "A="+failed, "--mount", "/no/such/path")...).WantCode(125)
	awaitGone(first, rotated, variable, commands, failed)
	if box.Inspect(); len(s.List("--all")) == 0 {
		t.Error("the record itself is gone")
	}
}
