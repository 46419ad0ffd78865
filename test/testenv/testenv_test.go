package testenv

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// verdict stands in for a test, and keeps how that test was ended.
type verdict struct {
	testing.TB
	skipped, failed string
}

func (v *verdict) Helper() {}

func (v *verdict) Skip(args ...any) {
	v.skipped = fmt.Sprint(args...)
	runtime.Goexit()
}

func (v *verdict) Fatalf(format string, args ...any) {
	v.failed = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func verdictOf(test func(testing.TB)) *verdict {
	v, done := new(verdict), make(chan struct{})
	go func() {
		defer close(done)
		test(v)
	}()
	<-done
	return v
}

func TestMissingToolSkipsExceptInCI(t *testing.T) {
	const tool = "no-such-program"
	needsTool := func(t testing.TB) { RequireTool(t, tool) }

	t.Setenv("CI", "")
	if v := verdictOf(needsTool); !strings.Contains(v.skipped, tool) {
		t.Errorf("outside CI: %+v, want a skip that names the program", v)
	}
	t.Setenv("CI", "true")
	if v := verdictOf(needsTool); !strings.Contains(v.failed, tool) {
		t.Errorf("in CI: %+v, want a failure that names the program", v)
	}
}

func TestEventuallyReturnsSoonAfterTheConditionHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		due := time.Now().Add(time.Second)
		Eventually(t, "a second to pass", func() bool { return time.Now().After(due) })
		if late := time.Since(due); late < 0 || late > 100*time.Millisecond {
			t.Errorf("returned %v after the condition held", late)
		}
	})
}

func TestEventuallyGivesUpAndSaysOnWhat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		v := verdictOf(func(t testing.TB) { Eventually(t, "pigs to fly", func() bool { return false }) })
		if !strings.Contains(v.failed, "pigs to fly") {
			t.Errorf("got %+v, want a failure that names the condition", v)
		}
	})
}
