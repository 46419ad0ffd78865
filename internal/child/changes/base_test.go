package changes

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestWholeSecondTimestampsErrTowardsAConflict(t *testing.T) {
	launch := time.Unix(1001, 900e6)
	b := &base{since: launch.UnixNano()}
	for ctime, want := range map[time.Time]bool{
		launch.Add(-1): false, launch.Add(1): true,
		time.Unix(1001, 0): true, time.Unix(1000, 0): true, time.Unix(999, 0): false,
	} {
		if got := b.touched(node{ctime: ctime.UnixNano()}); got != want {
			t.Errorf("a ctime %v from the launch counts as touched: %v", ctime.Sub(launch), got)
		}
	}
	b.precise = true
	if b.touched(node{ctime: time.Unix(1001, 0).UnixNano()}) {
		t.Error("a filesystem that keeps fractions was taken to have rounded")
	}
}

// This is what a workspace too large for the survey comes to.
func TestWithoutASurveyTheHostsChangesAreStillFound(t *testing.T) {
	host, upper := t.TempDir(), t.TempDir()
	write := func(top, content string, paths ...string) {
		for _, path := range paths {
			check(t, os.MkdirAll(filepath.Dir(filepath.Join(top, path)), 0o755))
			check(t, os.WriteFile(filepath.Join(top, path), []byte(content), 0o644))
		}
	}
	open := func(path string) tree {
		top, err := os.Open(path)
		check(t, err)
		t.Cleanup(func() { _ = top.Close() })
		return tree{top: top}
	}
	write(host, "old", "quiet/f", "changed/f", "changed/gone", "swap/d/f", "swap/other/f")
	launch := time.Now()
	awaitTick(t, launch)
	write(upper, "box", "quiet/f", "quiet/new", "changed/f", "changed/gone", "changed/new", "swap/d/f")
	check(t, unix.Setxattr(upper+"/changed/gone", originAttr, nil, 0))
	check(t, os.Remove(host+"/changed/gone"))
	check(t, os.Rename(host+"/swap/d", host+"/swap/was"))
	check(t, os.Rename(host+"/swap/other", host+"/swap/d"))

	h := &helper{upper: open(upper), host: open(host), base: baseOf(t, nil, launch)}
	found, err := h.scan(nil)
	check(t, err)
	got := map[string]string{}
	for _, d := range found {
		got[d.path], _, _ = strings.Cut(d.conflict, " on the host")
	}
	want := map[string]string{
		"quiet/f": "", "quiet/new": "", "changed/f": "", "changed/new": "", "changed/gone": "deleted", "swap/d/f": "its directory may have been replaced",
	}
	if !maps.Equal(got, want) {
		t.Errorf("the conflicts are %q, want %q", got, want)
	}
}

// awaitTick waits until the clock that stamps files, which lags by up to a tick, has passed since.
func awaitTick(t *testing.T, since time.Time) {
	t.Helper()
	for now := (unix.Timespec{}); now.Nano() <= since.UnixNano(); {
		check(t, unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now))
	}
}
