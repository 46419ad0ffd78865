package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/seccomp"
)

// unpacking is the part of a pull that writes the layers that the owner lacks, one tar stream at a time.
type unpacking struct {
	*pull
	manifest unpackmsg.Manifest
	// plain is as in a Record.
	plain bool
	// ids are those of all the image's layers. layers are the ones begun so far, of which the first
	// shared were stored already.
	ids    []string
	layers []Layer
	shared int
	// staged holds the new layers, by id.
	staged string

	// stream is the index of the tar stream that is being written, or comes next.
	stream int
	// pipe carries that stream. The supervisor holds both ends open, so that neither helper takes
	// the other's failure for one of its own.
	pipe []*os.File
	// written receives the writer's summary, or is closed if it has failed.
	written    chan unpackmsg.Summary
	unreadable unpackmsg.Unreadable
}

func (u *unpacking) prepare() (err error) {
	mapsIDs, err := u.store.canMapIDs()
	if err != nil {
		return err
	}
	var seed string
	if u.plain = !mapsIDs; u.plain {
		seed = fmt.Sprint(u.job.User.UID, u.job.User.GID)
	}
	u.ids = layerIDs(seed, u.manifest.Layers)
	u.layers = u.store.pinStored(u.owner, u.ids)
	if u.shared, u.stream = len(u.layers), len(u.layers); u.shared == len(u.ids) {
		u.stream = len(u.manifest.Layers)
	}
	// The operator may have lowered a limit since the shared layers were unpacked.
	if used, limits := sum(u.layers), u.job.Limits; used.Bytes > limits.Bytes {
		return u.refuse(errdefs.ImageUnavailable, limits.TooLarge().Error())
	} else if used.Entries > limits.Entries {
		return u.refuse(errdefs.ImageUnavailable, limits.TooMany().Error())
	}
	u.staged, err = os.MkdirTemp(u.store.tmp(), "")
	return err
}

func sum(layers []Layer) (total unpackmsg.Summary) {
	for _, l := range layers {
		total.Bytes, total.Entries = total.Bytes+l.Bytes, total.Entries+l.Entries
		total.CopiedBytes, total.LostXattrs = total.CopiedBytes+l.CopiedBytes, total.LostXattrs+l.LostXattrs
	}
	return total
}

// room returns how many more bytes the owner may store.
func (u *unpacking) room() uint64 {
	added := sum(u.layers[u.shared:])
	return u.quota - min(u.stored.bytes+added.Bytes+added.CopiedBytes, u.quota)
}

func (u *unpacking) dirOf(n int) string {
	if n < u.shared {
		return u.store.layerPath(u.owner, u.ids[n])
	}
	return filepath.Join(u.staged, u.ids[n])
}

// next starts a writer for the next stream and asks the reader for it, or reports that there is none.
func (u *unpacking) next(ctx context.Context, send reexec.Send) (done bool, err error) {
	if u.stream == len(u.manifest.Layers) {
		return true, nil
	}
	if len(u.layers) < len(u.ids) {
		if err := u.beginLayer(); err != nil {
			return true, err
		}
	}
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return true, os.NewSyscallError("pipe", err)
	}
	u.pipe = []*os.File{os.NewFile(uintptr(ends[0]), "stream"), os.NewFile(uintptr(ends[1]), "stream")}
	// A larger buffer only lets the two helpers work at once more often.
	_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, 1<<20)
	if err := u.startWriter(ctx); err != nil {
		return true, err
	}
	var files ipc.Files
	order := unpackmsg.Order{Layer: u.stream, Stream: files.Add(u.pipe[1])}
	return false, send(order, files...)
}

// beginLayer makes the next layer's directory. It stays root's, so the writer cannot replace those in it.
func (u *unpacking) beginLayer() error {
	dir, owner := u.dirOf(len(u.layers)), idmap.IDs{UID: account.StoredID, GID: account.StoredID}
	if u.plain {
		owner = idmap.IDs{UID: u.job.User.UID, GID: u.job.User.GID}
	}
	u.layers = append(u.layers, Layer{ID: u.ids[len(u.layers)]})
	err := errors.Join(os.Mkdir(dir, 0o755), os.Chmod(dir, 0o755))
	for _, name := range []string{unpackmsg.FilesDir, unpackmsg.PlainDir, unpackmsg.DevicesDir} {
		sub := filepath.Join(dir, name)
		err = errors.Join(err, os.Mkdir(sub, 0o755), os.Chmod(sub, 0o755), os.Chown(sub, owner.UID, owner.GID))
	}
	return err
}

func (u *unpacking) startWriter(ctx context.Context) (err error) {
	isLast := u.stream == len(u.manifest.Layers)-1
	job := unpackmsg.WriterJob{
		Confinement: unpackmsg.Confinement{User: u.job.User}, Limits: u.job.Limits, Used: sum(u.layers), Room: u.room(),
		Finish: isLast || len(u.layers) < len(u.ids), Sync: isLast,
	}
	if !u.plain {
		job.Capabilities = writerCapabilities
	}
	if job.Filter, err = seccomp.LayerWriter(!u.plain); err != nil {
		return err
	}
	var files ipc.Files
	for n := range slices.Backward(u.layers) {
		isTop := n == len(u.layers)-1
		tree, err := detached.TreeAt(u.dirOf(n), isTop)
		if err != nil {
			ipc.CloseAll(files)
			return err
		}
		if isTop {
			job.Dir = files.Add(tree)
		} else {
			job.Lower = append(job.Lower, files.Add(tree))
		}
	}
	trees, written := slices.Clone(files), make(chan unpackmsg.Summary, 1)
	job.Stream, u.written = files.Add(u.pipe[0]), written
	u.others.Go(func() {
		defer close(written)
		defer ipc.CloseAll(trees)
		var summary unpackmsg.Summary
		helper := u.helper(unpackmsg.WriterRole, job.Capabilities, idmap.StoredOnly())
		if err := reexec.Call(ctx, helper, job, files, func(reply *unpackmsg.Reply, _ reexec.Send) (bool, error) {
			if reply.Written == nil {
				return true, u.failure(reply)
			}
			summary = *reply.Written
			return true, nil
		}); err != nil {
			u.fail(u.explain(err))
			return
		}
		written <- summary
	})
	return nil
}

// endStream waits for the writer, once the reader has sent all of a stream.
func (u *unpacking) endStream(unreadable unpackmsg.Unreadable) error {
	_ = u.pipe[1].Close()
	summary, ok := <-u.written
	ipc.CloseAll(u.pipe)
	if !ok {
		// The cause of the context's end takes the place of this error.
		return context.Canceled
	}
	top := &u.layers[len(u.layers)-1]
	top.Bytes += min(summary.Bytes, u.room())
	top.CopiedBytes += min(summary.CopiedBytes, u.room())
	top.Entries, top.LostXattrs = top.Entries+min(summary.Entries, u.job.Limits.Entries), top.LostXattrs+summary.LostXattrs
	u.stream, u.unreadable = u.stream+1, unreadable
	return nil
}

// commit moves the new layers and then the image into the store, and leases it.
func (u *unpacking) commit() (*Lease, error) {
	for n := u.shared; n < len(u.layers); n++ {
		if err := u.store.addLayer(u.owner, u.dirOf(n), u.layers[n]); err != nil {
			return nil, err
		}
	}
	total := sum(u.layers)
	var notices []string
	if u.unreadable.Count > 0 {
		notices = append(notices, fmt.Sprintf("the image lacks %d of its files or directories that you cannot read, such as %.200q", u.unreadable.Count, u.unreadable.First))
	}
	if total.LostXattrs > 0 {
		notices = append(notices, fmt.Sprintf("the image lacks %d extended attributes, which the filesystem of the supervisor's state directory did not take", total.LostXattrs))
	}
	record := filepath.Join(u.staged, "record")
	if err := errors.Join(os.Mkdir(record, 0o700), syncDir(u.store.layerPath(u.owner, ""))); err != nil {
		return nil, err
	}
	return u.store.commit(record, &Image{Owner: u.owner, Record: Record{
		Digest: u.manifest.Digest, Created: time.Now(), Bytes: total.Bytes, Entries: total.Entries, Notice: strings.Join(notices, "; "),
		Layers: u.layers, Config: u.manifest.Config, Plain: u.plain,
	}}, u.name)
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// cleanUp removes whatever is in no image. The helpers must have gone.
func (u *unpacking) cleanUp() error {
	ipc.CloseAll(u.pipe)
	// RemoveAll does nothing for an empty path.
	return errors.Join(os.RemoveAll(u.staged), u.store.unpin(u.owner))
}
