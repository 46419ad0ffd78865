package rootfs

import "github.com/cordon/cordon/internal/model/rootplan"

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
