package main

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func largeFile() measurement {
	return measurement{
		name: "files-large", about: "copy a file of 1 GiB between directories on disk", rounds: 3,
		prepare: func(t testing.TB) []contender {
			return copies(t, "1 GiB", "head -c 1G /dev/urandom >original")
		},
	}
}

func smallFiles() measurement {
	return measurement{
		name: "files-small", about: "copy 2,000 files of 4 KiB in 20 directories", rounds: 5,
		prepare: func(t testing.TB) []contender {
			return copies(t, "2,000 files", "for d in $(seq 20); do mkdir -p original/$d; head -c 400K /dev/urandom | split -b 4K - original/$d/; done")
		},
	}
}

// copies compares ways to copy what script makes, named original. Each also removes
// its copy, so that every round starts alike. The supervisor's peak memory is
// printed when the run ends.
func copies(t testing.TB, what, script string) []contender {
	s := harness.Start(t)
	dir := s.TempDir()
	user := s.In(dir)
	user.Host("sh", "-ec", script).OK()
	box := user.Launch("--workspace", dir)
	t.Cleanup(func() {
		_, rest, _ := strings.Cut(harness.ReadFile(t, fmt.Sprintf("/proc/%d/status", s.PID())), "VmHWM:")
		var peak float64
		_, err := fmt.Sscan(rest, &peak)
		harness.Check(t, err)
		fmt.Printf("the supervisor's peak resident memory, with %s copied each way: %.1f MiB\n", what, peak/1024)
	})
	shell := func(name, command string) contender {
		return program(name, func() *exec.Cmd { return user.Command("sh", "-c", command+" && rm -r copy", box.ID) })
	}
	return []contender{
		shell("cp, with no sandbox", "cp -r --reflink=never original copy"),
		shell("supctl cp, in", "supctl cp original $0:copy"),
		shell("supctl cp, out", "supctl cp $0:original copy"),
	}
}
