package sandbox

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/spec"
)

// Doubt is why a sandbox is not known to be confined.
type Doubt int

// The doubts, numbered as in the API.
const (
	Confined Doubt = iota
	NoSuchSandbox
	StillStarting
	LaunchFailed
	HasEnded
	ReadBackFailed
	Mismatch
)

// Isolation is a report on a sandbox's confinement.
type Isolation struct {
	Reason  Doubt
	Message string
	// Mechanisms is nil if they could not be read.
	Mechanisms *Mechanisms
}

// Mechanisms are what the kernel says of a sandbox.
type Mechanisms struct {
	procfs.Status
	Namespaces []string
	// Seccomp says that init has a filter beyond any that its supervisor had.
	Seccomp      bool
	CgroupLayout string
	Limits       spec.Limits
	Mounts       []procfs.Mount
	Network      egress.Report
}

func requiredNamespaces() []string { return []string{"ipc", "mnt", "net", "pid", "uts"} }

// Isolation reads the sandbox's confinement back from the kernel and compares
// it with the spec. It does not wait for a launch.
func (s *Sandbox) Isolation(ctx context.Context) Isolation {
	if !isClosed(s.started) {
		return Isolation{Reason: StillStarting, Message: "the sandbox is still starting"}
	}
	release, err := s.hold(context.WithoutCancel(ctx))
	switch {
	case s.launchError() != nil:
		return Isolation{Reason: LaunchFailed, Message: err.Error()}
	case err != nil:
		return Isolation{Reason: HasEnded, Message: err.Error()}
	}
	defer release()
	return s.readBack()
}

// readBack also decides whether commands may run. The sandbox must be held.
func (s *Sandbox) readBack() Isolation {
	var report Isolation
	if m, err := s.readMechanisms(); err != nil {
		report = Isolation{Reason: ReadBackFailed, Message: "cannot read the sandbox's state from the kernel: " + err.Error()}
	} else if differences := s.differences(m); len(differences) > 0 {
		report = Isolation{Reason: Mismatch, Message: strings.Join(differences, "; "), Mechanisms: m}
	} else {
		report = Isolation{Mechanisms: m}
	}
	if m := report.Mechanisms; m != nil {
		m.Mounts = s.asWorkloadHasThem(m.Mounts)
	}
	// Init has neither, but commands do.
	if m, root := report.Mechanisms, s.image.root; m != nil && root != nil {
		m.Namespaces = slices.Sorted(slices.Values(append(m.Namespaces, "user")))
		m.Capabilities |= root.witnessed.Capabilities
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.suspect = report.Reason != Confined
	return report
}

func (s *Sandbox) readMechanisms() (*Mechanisms, error) {
	m, dir := &Mechanisms{CgroupLayout: s.manager.CgroupLayout()}, s.init.Proc(".")
	var limits cgroup.Limits
	var errs [5]error
	m.Status, errs[0] = procfs.ReadStatus(dir)
	m.Namespaces, errs[1] = procfs.OwnNamespaces(dir, requiredNamespaces())
	m.Mounts, errs[2] = procfs.ReadMounts(dir)
	limits, errs[3] = s.cgroup.Limits()
	m.Network, errs[4] = s.network.Inspect()
	m.Seccomp, m.Limits = m.SeccompFilters > s.inheritedFilters, spec.Limits(limits)
	return m, errors.Join(errs[:]...)
}

func (s *Sandbox) differences(m *Mechanisms) []string {
	var found []string
	expect := func(ok bool, format string, args ...any) {
		if !ok {
			found = append(found, fmt.Sprintf(format, args...))
		}
	}
	id, want := identityOf(s.root.Account), s.spec.Limits
	expect(slices.Equal(m.Namespaces, requiredNamespaces()), "its own namespaces are only %v", m.Namespaces)
	expect(int(m.UID) == id.UID && int(m.GID) == id.GID, "it runs as %d:%d, not %d:%d", m.UID, m.GID, id.UID, id.GID)
	expect(m.Capabilities == 0, "it has the capabilities %#x", m.Capabilities)
	expect(m.NoNewPrivs, "no_new_privs is off")
	expect(m.Seccomp, "it has no seccomp filter")
	// The kernel keeps memory in whole pages, and CPU time in whole microseconds.
	page := uint64(os.Getpagesize())
	expect(m.Limits.MemoryBytes == want.MemoryBytes/page*page, "its memory limit is %d, not %d", m.Limits.MemoryBytes, want.MemoryBytes)
	expect(m.Limits.Pids == want.Pids, "its pid limit is %d, not %d", m.Limits.Pids, want.Pids)
	expect(math.Abs(m.Limits.CPUs-want.CPUs) < 1e-4, "its CPU limit is %v, not %v", m.Limits.CPUs, want.CPUs)
	return slices.Concat(found, s.mountDifferences(m.Mounts), m.Network.Mismatches)
}

// mountDifferences compares the mount table with the one that init built, which
// was read before any command ran. A mount may go: the kernel detaches one when
// the host removes the file that it stands on, and what it covered shows again.
func (s *Sandbox) mountDifferences(now []procfs.Mount) []string {
	built := s.mounts
	var found []string
	describe := func(m procfs.Mount) string {
		if m.Writable {
			return fmt.Sprintf("a writable mount at %q", m.Target)
		}
		return fmt.Sprintf("a read-only mount at %q", m.Target)
	}
	for _, m := range now {
		if !s.isGuardsMount(m, false) && !slices.Contains(built, m) {
			found = append(found, "it has gained "+describe(m))
		}
	}
	for _, m := range built {
		if !slices.Contains(now, m) && !s.isGuardsMount(m, true) {
			found = append(found, "it has lost "+describe(m))
		}
	}
	return found
}

// mountsChanged is the one part of the read-back that every command pays for.
// Unlike the rest, a mount can be lost without root: by an editor on the host
// replacing a covered file. The sandbox must be held.
func (s *Sandbox) mountsChanged() bool {
	if len(s.spec.Grants()) == 0 {
		return false
	}
	// Polling the table would be cheaper, but the kernel reports no rename that way.
	now, err := procfs.ReadMounts(s.init.Proc("."))
	return err != nil || !slices.Equal(s.mounts, now) && len(s.mountDifferences(now)) > 0
}
