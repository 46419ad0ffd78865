// Package rootplan describes a sandbox's root filesystem: the plan that the supervisor
// makes and a child carries out, and the paths that both sides rely on. It is pure.
//
// The keeper stores each sandbox's Plan, so the JSON names and the values of Kind are fixed.
package rootplan

import (
	"maps"
	"slices"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/descriptor"
)

// Plan describes a root filesystem.
type Plan struct {
	Account  Account
	Hostname string
	// Resolver is the address of the DNS server.
	Resolver string
	// PrivateBytes bounds the private files that are in no Tmpfs.
	PrivateBytes uint64
	// Full shows all of the host's files, and not only its system directories.
	Full bool
	// Image, unless nil, takes the place of the host's directories.
	Image *Image
	// Layers are detached mounts of an image's layers, topmost first. Without Image, they hold
	// the private files of a snapshot that was pulled.
	Layers []descriptor.FD `json:",omitempty"`
	// Snapshots are detached mounts of the disks that lie above Layers, topmost first.
	Snapshots []descriptor.FD `json:",omitempty"`
	// Disk, unless it is 0, is a detached mount of the disk that takes the sandbox's changes.
	Disk descriptor.FD `json:",omitempty"`
	// Workspace is the target of a workspace that is shown at its host path.
	Workspace string
	// Mounts are made in order, so a parent must come before what lies in it.
	Mounts []Mount
	// Nested says that commands may make namespaces and mounts.
	Nested bool `json:",omitempty"`
	// Runtime says that the only commands are gVisor's runsc, which shows the workload a part of this root.
	Runtime bool `json:",omitempty"`
	// Cgroups are shown in CgroupDir.
	Cgroups []Cgroup `json:",omitempty"`
	// Env has variables that commands need in this root.
	Env map[string]string `json:",omitempty"`
}

// Image makes the root an overlay on an image whose files belong to the workload.
type Image struct {
	// Root says that the workload sees itself as uid 0.
	Root bool
	// Dir, unless empty, is a directory to make if the image lacks it.
	Dir string `json:",omitempty"`
}

// Account is the workload's user.
type Account struct {
	Name   string
	UID    int
	Groups []Group // the primary group first
	// Home is private to the sandbox.
	Home string
	// HomeFiles are the files that Home begins with, by their paths in it.
	HomeFiles map[string]string `json:",omitempty"`
}

// Group is one of the workload's groups.
type Group struct {
	Name string
	GID  int
}

// GIDs returns the ids of the account's groups.
func (a Account) GIDs() []int {
	gids := make([]int, len(a.Groups))
	for i, g := range a.Groups {
		gids[i] = g.GID
	}
	return gids
}

// User returns the credentials that a process of the workload has on the host.
func (a Account) User() account.User {
	return account.User{UID: a.UID, GID: a.Groups[0].GID, Groups: a.GIDs()}
}

// Kind says what a Mount puts at its target.
type Kind int

const (
	// Grant attaches Mount.Tree.
	Grant Kind = iota
	// Private makes an empty directory.
	Private
	// Mask hides what is at the target, if anything, under an empty read-only
	// file or directory.
	Mask
	// Hide is a Mask whose target must exist, and cannot then be moved.
	Hide
	// Protect makes the target read-only, and keeps it from being moved.
	Protect
	// Tmpfs mounts a new tmpfs of Size bytes.
	Tmpfs
	// Staged shows an empty directory read-only. It can be filled at StagingPath.
	Staged
	// Link makes a symbolic link to Plan.Workspace, unless the target is the host's or taken.
	Link
	// HomeFile shows one of Account.HomeFiles on top of the volume or the layers that may have an older one.
	HomeFile
)

// Mount is one addition to the standard root.
type Mount struct {
	Kind   Kind
	Target string
	// Tree is the detached mount that a Grant attaches.
	Tree descriptor.FD `json:",omitempty"`
	// Writable says how a Grant's tree was made, or that a Private directory
	// belongs to the workload.
	Writable bool
	// Size is the size of a Tmpfs in bytes.
	Size uint64
	// Field names the part of the request that asked for the mount.
	Field string
}

// TargetError reports a mount target that cannot be used. Field names it in the caller's request.
type TargetError struct {
	Field   string
	Problem string
}

func (e *TargetError) Error() string { return e.Field + ": " + e.Problem }

// FitsBase reports whether the plan can be finished on a base: a root that a spare
// init built before the plan was known.
func (p Plan) FitsBase() bool {
	return !p.Full && !p.Nested && !p.Runtime && p.Image == nil && !slices.ContainsFunc(p.Mounts, func(m Mount) bool { return IsAtOrBeneath(m.Target, OptDir) })
}

// HasDisk reports whether the sandbox's changes go to a disk, and not to memory.
func (p Plan) HasDisk() bool { return p.Disk != 0 }

// IsLayered reports whether the sandbox's private files are an overlay.
func (p Plan) IsLayered() bool { return p.HasDisk() || len(p.Layers)+len(p.Snapshots) > 0 }

// Tmpfs returns the size of each private tmpfs, keyed by a path in the sandbox that
// neither the workload nor the host can redirect.
func (p Plan) Tmpfs() map[string]uint64 {
	sizes := map[string]uint64{"/": p.PrivateBytes}
	if p.Image != nil {
		sizes = map[string]uint64{UpperHandle: p.PrivateBytes}
	}
	for i, m := range p.Mounts {
		if m.Kind == Tmpfs {
			sizes[TmpfsHandle(i)] = m.Size
		}
	}
	return sizes
}

// OwnFilesystems returns a path on each filesystem that only the sandbox has.
func (p Plan) OwnFilesystems() []string {
	own := append(slices.Collect(maps.Keys(p.Tmpfs())), "/")
	// Without an image, a disk shows only at these.
	for _, dir := range []string{"/tmp", "/var/tmp"} {
		if p.Image == nil && p.IsLayered() && !slices.ContainsFunc(p.Mounts, func(m Mount) bool { return IsAtOrBeneath(dir, m.Target) }) {
			own = append(own, dir)
		}
	}
	return own
}

// MaxFiles returns how many files a private tmpfs of the given size may hold. An empty
// file takes up to 1.5 KiB of memory and none of the size. At this ratio, a sandbox with
// both limits reached has a tenth of its memory left, which rm needs to list the files.
func MaxFiles(bytes uint64) uint64 {
	const skeleton = 256
	return skeleton + bytes/(8<<10)
}
