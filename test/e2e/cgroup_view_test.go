package e2e

import (
	"fmt"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// imageOfHostPrograms returns the flags for an image in which the host's programs run.
func imageOfHostPrograms(t *testing.T, owner harness.User) []string {
	t.Helper()
	entries := slices.Concat(imageBase(t), []imageEntry{imageLink("lib", "usr/lib"), imageLink("lib64", "usr/lib64")})
	return []string{"--image", imageDirectory(t, owner, entries...), "--mount", "/usr"}
}

func TestRuntimesSeeTheSandboxsLimits(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	java, err := filepath.EvalSymlinks(testenv.RequireTool(t, "/usr/bin/java"))
	harness.Check(t, err)
	testenv.RequireTool(t, "/usr/bin/node")
	goProgram := harness.Build(t, "test/e2e/testdata/limits")
	s := harness.Start(t, harness.Survivable())
	other := s.Launch()
	other.Sh("exec sleep 600", "--detach").OK()

	check := func(t *testing.T, box harness.Sandbox) {
		t.Helper()
		box.Exec(java, "-Xlog:gc+init", "-version").WantOutHas("Memory: 256M\n", ", 1 available\n", "Heap Max Capacity: 12")
		box.Exec("/usr/bin/node", "-p", "[process.constrainedMemory() >> 20, v8.getHeapStatistics().heap_size_limit < 2**29].join()").WantOut("256,true\n")
		box.Exec("/mnt/limits").WantOut(fmt.Sprintf("Go: %d processors, quota 100000\n", min(2, runtime.NumCPU())))
		box.Sh("cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes").WantOut("268435456\n")

		// Commands own their groups' cgroup.procs, so only the read-only mounts keep them from those.
		box.Sh(`for f in $(find /sys/fs/cgroup -type f \( -name '*.max' -o -name '*limit_in_bytes' -o -name '*quota_us' -o -name cgroup.procs \)); do
			true 2>/dev/null >>$f && echo $f; done; [ -n "$f" ] && ! mkdir ${f%/*}/new 2>/dev/null`).WantOut("")
		// It sees only its own group and its commands'. Those of ended commands may go while they are listed.
		own := regexp.MustCompile(`^/sys/fs/cgroup(/.*[.]work/` + box.ID + `)?(/cmd-\d+)?/cgroup.procs$`)
		for _, file := range strings.Fields(box.Sh("find /sys/fs/cgroup -name cgroup.procs 2>/dev/null; true").OK()) {
			if !own.MatchString(file) {
				t.Errorf("the sandbox sees %s", file)
			}
		}
	}
	limits := []string{"--memory", "256MiB", "--cpus", "1", "--mount", goProgram + ":/mnt/limits"}
	t.Run("from a spare, and after a restart", func(t *testing.T) {
		spares := s.Spares()
		box := s.T(t).Launch(limits...)
		if !slices.ContainsFunc(spares, func(spare harness.Spare) bool { return spare.ID == box.ID }) {
			t.Fatalf("%s is none of the spares %v", box.ID, spares)
		}
		check(t, box)
		s.Kill()
		s.Restart()
		check(t, box)
	})
	t.Run("as root in an image", func(t *testing.T) {
		// Debian's JDK has links to its settings in /etc.
		settings, _ := filepath.Glob("/etc/java-*")
		flags := slices.Concat(limits, imageOfHostPrograms(t, s.User), []string{"--root"})
		for _, dir := range settings {
			flags = append(flags, "--mount", dir)
		}
		check(t, s.T(t).Launch(flags...))
	})
}
