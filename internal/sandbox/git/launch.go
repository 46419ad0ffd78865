package git

import (
	"os"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// Launch describes a new sandbox to Prepare, which changes and closes nothing in it.
type Launch struct {
	ID    string
	Owner caller.Identity
	Spec  spec.Spec
	// SharedRoots are the operator's shared_roots, as they were when the launch began.
	SharedRoots []string
	// Account is the workload's user, and AsRoot says that the workload sees itself as uid 0.
	Account rootplan.Account
	AsRoot  bool
	// Grants are the host's paths that the sandbox sees, the workspace among them.
	Grants plan.Grants
	// Mounted are the targets of the mounts planned so far, and Hidden the paths that the
	// guard hides. Both are paths in the sandbox.
	Mounted, Hidden []string
	// Hold is gitmsg.Prepare.Hold.
	Hold []string
	// Redacted returns the files, relative to the workspace, that are shown without their secrets.
	Redacted func() []string
	// SpareFiles is how many descriptors Plan.Mounts may take for repositories and LFS objects.
	// The plan has two more, for the git directories and the settings.
	SpareFiles int
	// PlaceHelper returns the sandbox's cgroup for helpers. Prepare closes it.
	PlaceHelper func() (cgroup.Placement, error)
	// BeginWork makes a directory, with a disk of bounded size, for the workload's commits.
	BeginWork func(dir string) error
	// MountGrant returns a detached mount of a host directory, as the workload is to see it.
	MountGrant func(spec.Grant, *os.File) (*os.File, error)
	// Run counts the starts of a kept sandbox after its first.
	Run int
	// Journal is the path of the journal that the launch has begun, or "".
	Journal string
}

// Plan is what git adds to a launch.
type Plan struct {
	// Mounts are in the order in which to make them. The caller closes their files.
	Mounts []backend.Mount
	// HomeFiles and Env are for the fields of those names in the root's plan.
	HomeFiles, Env map[string]string
	// Obeyed are patterns and host paths of files that the host's git reads or runs, and
	// GitDirs the sandbox's paths of uncovered git directories. Both are for the guard.
	Obeyed, GitDirs []string
	Notices         []advice.Message
}
