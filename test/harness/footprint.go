package harness

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
)

// Member is a process in the supervisor's cgroup or beneath it.
type Member struct {
	// PID is the process id outside the sandbox.
	PID int
	// Cgroup is the process's v2 cgroup, relative to the supervisor's. For a sandbox's
	// process that is INSTANCE/ and then ID/init, UID.helpers/ID/gateway or
	// UID.work/ID/cmd-N.
	Cgroup string
	// Command is the process's arguments, joined by spaces.
	Command string
}

// Processes lists the supervisor and the processes that it has started, except the
// keeper and the spares.
func (s *Supervisor) Processes() []Member {
	members, spares := s.awaitSpares()
	return slices.DeleteFunc(members, func(m Member) bool {
		return m.isKeeper() || slices.ContainsFunc(spares, func(spare Spare) bool { return spare.PID == m.PID })
	})
}

func (m Member) isKeeper() bool { return strings.HasSuffix(m.Cgroup, "/keeper") }

// Keeper returns the keeper's process id, or 0 if none runs.
func (s *Supervisor) Keeper() int {
	members := s.members()
	if i := slices.IndexFunc(members, Member.isKeeper); i >= 0 {
		return members[i].PID
	}
	return 0
}

// Helpers lists the processes that serve sandboxes from outside them.
func (s *Supervisor) Helpers() []Member {
	return slices.DeleteFunc(s.members(), func(m Member) bool { return !strings.Contains(m.Cgroup, "helpers/") })
}

// members lists every process in the supervisor's cgroup and beneath it.
func (s *Supervisor) members() []Member {
	var members []Member
	for _, dir := range directories(s.Cgroup.Unified) {
		// A group or a process that has gone meanwhile reads as empty.
		procs, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		for field := range strings.FieldsSeq(string(procs)) {
			argv, _ := os.ReadFile("/proc/" + field + "/cmdline")
			pid, _ := strconv.Atoi(field)
			members = append(members, Member{
				PID:     pid,
				Cgroup:  strings.TrimPrefix(dir, s.Cgroup.Unified),
				Command: strings.TrimSpace(strings.ReplaceAll(string(argv), "\x00", " ")),
			})
		}
	}
	return members
}

// Cgroups lists the cgroups that the supervisor has made, in every hierarchy,
// including the spares' cgroups.
func (s *Supervisor) Cgroups() []string {
	s.awaitSpares()
	var made []string
	for _, root := range s.Cgroup.Dirs() {
		made = append(made, slices.DeleteFunc(directories(root), func(dir string) bool {
			return dir == root || filepath.Base(dir) == cgroup.SupervisorGroup
		})...)
	}
	return made
}

func directories(root string) []string {
	var dirs []string
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

// Footprint counts what a supervisor holds in the kernel.
type Footprint struct {
	// Processes includes children that have ended and were not reaped.
	Processes, Descriptors, Mounts, Cgroups int
	// Kept counts the keeper's descriptors.
	Kept int
}

// Footprint counts what the supervisor and its spares hold now. Each open client
// connection counts as a descriptor.
func (s *Supervisor) Footprint() Footprint {
	s.t.Helper()
	members, _ := s.awaitSpares()
	proc := fmt.Sprint("/proc/", s.PID())
	// The spares' pool opens a file for a moment whenever it looks at the host. A leak is in every listing.
	descriptors := math.MaxInt
	for range 3 {
		open, err := os.ReadDir(proc + "/fd")
		Check(s.t, err)
		descriptors = min(descriptors, len(open))
		time.Sleep(time.Millisecond)
	}
	kept, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", s.Keeper())) // With no keeper the list is empty.
	return Footprint{
		Kept:        len(kept),
		Processes:   len(members) + s.zombies(),
		Descriptors: descriptors,
		Mounts:      strings.Count(ReadFile(s.t, proc+"/mountinfo"), "\n"),
		Cgroups:     len(s.Cgroups()),
	}
}

// zombies counts the supervisor's unreaped children, which no cgroup lists.
func (s *Supervisor) zombies() int {
	paths, _ := filepath.Glob("/proc/[0-9]*/stat")
	n := 0
	for _, path := range paths {
		stat, _ := os.ReadFile(path)
		if strings.Contains(string(stat), fmt.Sprintf(") Z %d ", s.PID())) {
			n++
		}
	}
	return n
}

// AwaitFootprint waits until no count of the footprint is higher than in before.
func (s *Supervisor) AwaitFootprint(before Footprint) {
	s.t.Helper()
	var now Footprint
	await(s.t, func() string { return fmt.Sprintf("the supervisor's %+v to return to %+v", now, before) }, func() bool {
		now = s.Footprint()
		return now.Processes <= before.Processes && now.Descriptors <= before.Descriptors &&
			now.Mounts <= before.Mounts && now.Cgroups <= before.Cgroups && now.Kept <= before.Kept
	})
}

// Running counts the supervisor's descendants that have exactly this command line, inside gVisor too.
func (s *Supervisor) Running(command string) int {
	var commands []string
	for _, m := range s.Processes() {
		commands = append(append(commands, m.Command), s.commandsInGVisor(m)...)
	}
	return len(slices.DeleteFunc(commands, func(c string) bool { return c != command }))
}

// Helper returns the process id of a sandbox's "init" or "gateway". It ends the test
// if there is no such process.
func (s *Supervisor) Helper(box Sandbox, role string) int {
	s.t.Helper()
	members := s.Processes()
	i := slices.IndexFunc(members, func(m Member) bool { return strings.HasSuffix(m.Cgroup, "/"+box.ID+"/"+role) })
	if i < 0 {
		s.t.Fatalf("sandbox %s has no %s among %v", box.ID, role, members)
	}
	return members[i].PID
}

// CPUTicks returns the clock ticks that a process has used.
func CPUTicks(t testing.TB, pid int) int {
	t.Helper()
	_, stat, _ := strings.Cut(ReadFile(t, fmt.Sprintf("/proc/%d/stat", pid)), ") ")
	var user, system int
	_, err := fmt.Sscan(strings.Join(strings.Fields(stat)[11:13], " "), &user, &system)
	Check(t, err)
	return user + system
}
