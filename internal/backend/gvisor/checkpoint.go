package gvisor

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/native"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	// programsEntry, in guestBucket, has the kernel and the guest that a sandbox with a disk was started with.
	programsEntry = "programs"

	checkpointTimeout = 30 * time.Minute
)

// checkpoints is an instance's part in saving memory, and in going on from it.
type checkpoints struct {
	// kernel and guest are the programs. They are nil unless the sandbox has a disk.
	kernel, guest *os.File
	// wasFrozen says that the sandbox was paused before the latest Checkpoint.
	wasFrozen bool
}

// needs is backend.Checkpoint.Needs, a stored format.
type needs struct {
	// Runsc is the digest of the kernel that wrote the checkpoint, and Guest is guestmsg.Version.
	Runsc string `json:"runsc"`
	Guest int    `json:"guest"`
	// Shape lists what gVisor cannot change in a kernel that it restores.
	Shape []string `json:"shape"`
	// Mapped are the host's files that processes run. Their pages are not in the checkpoint.
	Mapped []guestmsg.File `json:"mapped,omitempty"`
}

// shapeOf describes a sandbox's user and mounts in words that complete "it has".
func shapeOf(user backend.Account, mounts []rootplan.Mount) []string {
	shape := []string{fmt.Sprintf("the user %d with the groups %v", user.UID, user.GIDs())}
	for n, m := range mounts {
		switch {
		case m.Field == spec.IsolationField:
		case m.Kind == rootplan.Staged:
			shape = append(shape, fmt.Sprintf("the directory %q as mount %d", m.Target, n))
		case m.Kind != rootplan.Grant && m.Kind != rootplan.Tmpfs && m.Kind != rootplan.Protect:
		case m.Writable:
			shape = append(shape, fmt.Sprintf("a writable mount at %q", m.Target))
		default:
			shape = append(shape, fmt.Sprintf("a read-only mount at %q", m.Target))
		}
	}
	return shape
}

// Checkpoint implements backend.Checkpointer.
func (i *instance) Checkpoint(ctx context.Context, dir *os.File) (c backend.Checkpoint, err error) {
	ctx, cancel := context.WithTimeout(ctx, checkpointTimeout)
	defer cancel()
	root := i.outer.RootPlan()
	n := needs{Guest: guestmsg.Version, Shape: shapeOf(root.Account, root.Mounts)}
	if n.Runsc, err = i.backend.digests.of(i.checkpoints.kernel); err == nil {
		c.Digest, err = i.backend.digests.of(i.checkpoints.guest)
	}
	// Without a pause, gVisor would let the processes change files before the disk is copied.
	if _, i.checkpoints.wasFrozen = i.loadPause(); err == nil && !i.checkpoints.wasFrozen {
		err = i.Freeze(ctx)
	}
	if err != nil {
		return c, err
	}
	paused, _ := i.loadPause()
	if n.Mapped = paused.Mapped; paused.OwnNetwork {
		err = errdefs.New(errdefs.MemoryUnusable, "", "it has a network of its own making, as Docker's or one in a further network namespace, which gVisor cannot restore")
	} else if err = i.runsc(ctx, dir, "checkpoint", "image-path=/proc/self/fd/0", "leave-running", "compression=none", "exclude-committed-zero-pages"); err != nil {
		err = errdefs.New(errdefs.MemoryUnusable, "", "%s", err.Error())
	} else if c.Needs, err = json.Marshal(n); err == nil {
		c.Program, err = reopen(i.checkpoints.guest)
	}
	if err != nil {
		return c, errors.Join(err, i.Proceed(ctx))
	}
	return c, nil
}

// Proceed implements backend.Checkpointer.
func (i *instance) Proceed(ctx context.Context) error {
	if i.checkpoints.wasFrozen {
		return nil
	}
	return i.Thaw(ctx)
}

// prepareCheckpoints keeps what a later checkpoint needs, and checks that the plan's memory, if it has any, can go on here.
func (i *instance) prepareCheckpoints(plan *backend.Plan) (err error) {
	if plan.Memory != nil {
		if err := i.checkNeeds(plan); err != nil {
			return errdefs.New(errdefs.MemoryUnusable, "", "%w", err)
		}
	}
	if !i.sandbox.Spec.HasDisk() {
		return nil
	}
	c := &i.checkpoints
	if c.kernel, err = reopen(i.programs[runscmsg.Sentry]); err == nil {
		c.guest, err = reopen(i.programs[guestmsg.Binary])
	}
	if err != nil {
		return err
	}
	return i.sandbox.Bucket.Sub(guestBucket).Put(programsEntry, nil, c.kernel, c.guest)
}

// imageMount returns the mount of a plan's memory, if it has any. The file stays the plan's.
func imageMount(plan *backend.Plan) []backend.Mount {
	if plan.Memory == nil {
		return nil
	}
	return []backend.Mount{{Mount: rootplan.Mount{Kind: rootplan.Grant, Target: runscmsg.ImageDir, Field: spec.IsolationField}, File: plan.Memory.Dir}}
}

// adoptCheckpoints takes over what prepareCheckpoints has kept.
func (i *instance) adoptCheckpoints() {
	if files, _ := i.sandbox.Bucket.Sub(guestBucket).Get(programsEntry, nil); len(files) == 2 {
		i.checkpoints.kernel, i.checkpoints.guest = files[0], files[1]
	}
}

func (c *checkpoints) close() { ipc.CloseAll([]*os.File{c.kernel, c.guest}) }

// checkNeeds says why a plan's memory cannot go on, or returns nil.
func (i *instance) checkNeeds(plan *backend.Plan) error {
	var n needs
	runsc, err := i.backend.digests.of(i.programs[runscmsg.Sentry])
	switch err := errors.Join(err, json.Unmarshal(plan.Memory.Needs, &n)); {
	case err != nil:
		return err
	case runsc != n.Runsc:
		return errors.New("runsc has changed since it was saved, and gVisor restores only what the same version wrote")
	case n.Guest != guestmsg.Version:
		return fmt.Errorf("its guest speaks version %d, which this release does not know", n.Guest)
	}
	var mounts []rootplan.Mount
	for _, m := range plan.Mounts {
		mounts = append(mounts, m.Mount)
	}
	shape := shapeOf(plan.Account, mounts)
	if at := slices.IndexFunc(n.Shape, func(part string) bool { return !slices.Contains(shape, part) }); at >= 0 {
		return fmt.Errorf("its sandbox had %s, and this one has not", n.Shape[at])
	}
	if at := slices.IndexFunc(shape, func(part string) bool { return !slices.Contains(n.Shape, part) }); at >= 0 {
		return fmt.Errorf("this sandbox has %s, and its own had not", shape[at])
	}
	for _, file := range n.Mapped {
		// A path that a mount covers is not the host's.
		if slices.ContainsFunc(mounts, func(m rootplan.Mount) bool { return rootplan.IsAtOrBeneath(file.Path, m.Target) }) {
			continue
		}
		if info, err := os.Lstat(file.Path); err != nil || info.Size() != file.Size || info.ModTime().UnixNano() != file.Modified {
			return fmt.Errorf("its processes run the host's %q, which has changed since", file.Path)
		}
	}
	return nil
}

// restore has a kernel that waits for the plan's memory go on from that.
func (i *instance) restore(ctx context.Context) error {
	if !i.boot.kernel.Restores {
		return nil
	}
	err := i.runsc(ctx, nil, "restore", "detach", "bundle="+runscmsg.StateDir, "image-path="+runscmsg.ImageDir)
	if err != nil && (ctx.Err() == nil || errors.Is(context.Cause(ctx), context.DeadlineExceeded)) {
		return errdefs.New(errdefs.MemoryUnusable, "", "%s", i.nameMissingFile(err.Error()))
	}
	return err
}

// nameMissingFile returns the text of a failed restore, or a better one if that is about a file which has gone.
func (i *instance) nameMissingFile(text string) string {
	found := regexp.MustCompile(`failed to walk \\+"(.*?)\\+" of type \S+ in mount \\+".*?:(/.*?)\\+"`).FindStringSubmatch(text)
	if found == nil {
		return text
	}
	root, name := i.outer.RootPlan(), path.Join(found[2], found[1])
	for _, m := range append(native.ShownMounts(&root, i.sandbox.Spec), runscmsg.Mount{Target: "/", Source: runscmsg.RootDir}) {
		if m.Source != "" && rootplan.IsAtOrBeneath(name, m.Source) {
			return fmt.Sprintf("a process has %s open, which this sandbox does not have", path.Join(m.Target, name[len(m.Source):]))
		}
	}
	return text
}

// reopen opens for reading the file that another descriptor refers to.
func reopen(file *os.File) (*os.File, error) { return os.Open(fmt.Sprint("/proc/self/fd/", file.Fd())) }

// digests remembers the digests of programs, which take long to read. The zero value is ready.
type digests struct{ known sync.Map }

func (d *digests) of(program *os.File) (string, error) {
	key, err := identityOf(program)
	if err != nil {
		return "", err
	}
	if digest, ok := d.known.Load(key); ok {
		return fmt.Sprint(digest), nil
	}
	file, err := reopen(program)
	if err != nil {
		return "", err
	}
	defer file.Close()
	sum := sha256.New()
	if _, err := io.Copy(sum, file); err != nil {
		return "", err
	}
	digest := hex.EncodeToString(sum.Sum(nil))
	d.known.Store(key, digest)
	return digest, nil
}
