package rootfs

import (
	"os"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
)

import build "github.com/cordon/cordon/internal/child/rootfs"

// These have moved to rootplan.
type (
	Plan        = rootplan.Plan
	Account     = rootplan.Account
	Group       = rootplan.Group
	Mount       = rootplan.Mount
	TargetError = rootplan.TargetError
)

// These have moved to rootplan.
const (
	RunDir  = rootplan.RunDir
	Grant   = rootplan.Grant
	Private = rootplan.Private
	Mask    = rootplan.Mask
	Hide    = rootplan.Hide
	Protect = rootplan.Protect
	Tmpfs   = rootplan.Tmpfs
	Staged  = rootplan.Staged
	Link    = rootplan.Link
)

// StagingPath has moved to rootplan.
func StagingPath(index int) string { return rootplan.StagingPath(index) }

// MaxFiles has moved to rootplan.
func MaxFiles(bytes uint64) uint64 { return rootplan.MaxFiles(bytes) }

// Build has moved to child/rootfs, where a Grant names its tree. Here each takes the next.
func Build(plan Plan, trees []*os.File) error {
	var last ipc.FD
	for i := range plan.Mounts {
		if plan.Mounts[i].Kind == Grant {
			last++
			plan.Mounts[i].Tree = last
		}
	}
	return build.Build(plan, trees)
}
