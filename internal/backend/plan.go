package backend

import (
	"os"
	"slices"

	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

// Account is the workload's user.
type Account = rootplan.Account

// Plan is what an instance is to show the workload, beyond what its spec says. It
// has descriptors in place of the host's paths.
type Plan struct {
	Account Account
	// Layers are an image's, topmost first. They take the place of the host's directories.
	Layers []*os.File
	// ImageDir, unless empty, is a directory to make if the image lacks it.
	ImageDir string
	// Snapshots are the disks of the snapshots that lie above Layers, topmost first.
	Snapshots []*os.File
	// Disk, unless nil, takes the sandbox's changes.
	Disk *os.File
	// Workspace is the target of a workspace that is shown at its host path.
	Workspace string
	// Mounts are made outermost first, and at one depth in this order.
	Mounts []Mount
	// PrivateBytes bounds the private files that are in no tmpfs of their own.
	PrivateBytes uint64
	// Guard says which writes are held, and which files are hidden.
	Guard guardmsg.Config
	// Journal, unless nil, is the file in which the guard records its changes to the workspace.
	Journal *os.File
	// Time is a file time later than that of the image's files, and no later than a command's.
	Time int64
	// Broker, unless nil, is a socket for the instance to listen on.
	Broker *os.File
	// Memory, unless nil, has the processes that the instance goes on with.
	Memory *Memory
}

// Mount is one addition to the standard root.
type Mount struct {
	rootplan.Mount
	// File is the detached mount of a rootplan.Grant.
	File *os.File
}

// Close closes the plan's files.
func (p *Plan) Close() {
	ipc.CloseAll(slices.Concat(p.Layers, p.Snapshots, []*os.File{p.Disk, p.Broker, p.Journal}))
	if p.Memory != nil {
		ipc.CloseAll([]*os.File{p.Memory.Dir, p.Memory.Program})
	}
	for _, m := range p.Mounts {
		ipc.CloseAll([]*os.File{m.File})
	}
}

// Trees makes the detached mounts of a plan, with the owners that the workload is to see.
type Trees interface {
	// GrantTree returns the tree of a path that the caller has opened.
	GrantTree(source *os.File, grant spec.Grant) (*os.File, error)
	// UpperLayerMapper returns what must be applied to the tree that holds a copy-on-write
	// workspace's changes, or nil if nothing need be. An overlay itself takes no id map.
	UpperLayerMapper() func(tree *os.File) error
	// IDBlock returns the first of the host's ids that stand for the sandbox's other users, or 0 if it has only one user.
	IDBlock() int
	// MapStored shows the files that stored owns, in the trees of a volume or of disks, as the workload's.
	MapStored(stored idmap.IDs, trees ...*os.File) error
}
