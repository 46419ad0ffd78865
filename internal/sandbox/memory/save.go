package memory

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/sandbox/command"
)

// ErrNoRoom says that a checkpoint takes more than its owner may store.
var ErrNoRoom = errors.New("there is no room for the sandbox's memory")

const (
	// measureEvery is how often a checkpoint is measured while it is written.
	measureEvery = 20 * time.Millisecond
	// maxImageFiles bounds the files that gVisor may write. It has three.
	maxImageFiles = 16
	// closePatience is how long gVisor has to close those files, which it does only after it has answered.
	closePatience = 10 * time.Second
)

// Source is a sandbox that runs.
type Source struct {
	Instance backend.Instance
	User     backend.Account
	Network  interface{ Remembered() egress.Remembered }
	Routes   func() ([]route.Route, error)
	Commands *command.Table
	// MemoryBytes is the sandbox's limit.
	MemoryBytes uint64
}

// Room returns how many more bytes an owner may store, with a checkpoint counted as far as it is written. It tries to free need of them.
type Room func(need int64) (left int64, _ error)

// A Saver is Store.Save for one sandbox.
type Saver func(ctx context.Context, parent string, room Room) (proceed func(), _ error)

// Save writes a checkpoint into parent, where it counts from Commit on. The sandbox
// changes no file until proceed, or if life ends first, ever.
func (s *Store) Save(life context.Context, from Source, parent string, room Room) (proceed func(), err error) {
	instance, ok := from.Instance.(backend.Checkpointer)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	dir := filepath.Join(parent, pendingName)
	defer func() {
		if err != nil {
			err = errors.Join(err, os.RemoveAll(dir))
		}
	}()
	mount, err := newImageDir(dir, from.User)
	if err != nil {
		return nil, err
	}
	defer mount.Close()
	left, err := room(0)
	if err != nil {
		return nil, err
	}
	// gVisor cannot be interrupted while it writes. One that writes far more than it holds has been subverted.
	stopWatching := watchSize(dir, left+2*int64(from.MemoryBytes), from.Instance.Kill) //nolint:gosec // The spec bounds it.
	defer stopWatching()
	checkpoint, err := instance.Checkpoint(life, mount)
	if err != nil {
		return nil, err
	}
	defer checkpoint.Program.Close()
	proceed = func() {
		if life.Err() != nil {
			return
		}
		if err := instance.Proceed(life); err != nil {
			from.Instance.Kill(fmt.Errorf("it did not go on after a checkpoint: %w", err))
		}
	}
	if err = takeImageDir(dir, mount, closePatience); errors.Is(err, unix.EBUSY) {
		from.Instance.Kill(errors.New("gVisor has kept a checkpoint open"))
	}
	if err == nil {
		err = s.writeRecord(dir, from, checkpoint)
	}
	if taken := size(dir); err == nil && taken >= left {
		if left, err = room(taken); err == nil && left <= 0 {
			err = ErrNoRoom
		}
	}
	if err != nil {
		proceed()
		return nil, err
	}
	return proceed, nil
}

// newImageDir makes a checkpoint's directory, and returns a mount of the part that user may write. No path leads there but through the mount.
func newImageDir(dir string, user backend.Account) (*os.File, error) {
	image := filepath.Join(dir, imageName)
	if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(image, 0o700), os.Chown(image, user.UID, user.User().GID)); err != nil {
		return nil, err
	}
	return detached.TreeAt(image, true)
}

// takeImageDir makes the image root's, and readable by whoever is given a mount of it.
func takeImageDir(dir string, mount *os.File, patience time.Duration) error {
	// The kernel refuses this while any file is open for writing through the mount, so nothing can change afterwards.
	err := detached.Seal(mount)
	for deadline := time.Now().Add(patience); errors.Is(err, unix.EBUSY) && time.Now().Before(deadline); err = detached.Seal(mount) {
		time.Sleep(time.Millisecond)
	}
	if err != nil {
		return err
	}
	image := filepath.Join(dir, imageName)
	entries, err := imageFiles(dir)
	for _, entry := range entries {
		name := filepath.Join(image, entry.Name())
		if !entry.Type().IsRegular() || len(entries) > maxImageFiles {
			return errors.New("gVisor has written something other than a checkpoint")
		}
		err = errors.Join(err, os.Lchown(name, 0, 0), os.Chmod(name, 0o444)) //nolint:gosec // The directories above it are closed.
	}
	return errors.Join(err, os.Chown(image, 0, 0), os.Chmod(image, 0o755)) //nolint:gosec // Likewise.
}

func (s *Store) writeRecord(dir string, from Source, checkpoint backend.Checkpoint) (err error) {
	r := record{Version: version, Needs: checkpoint.Needs, Program: checkpoint.Digest, Network: from.Network.Remembered(), Placeholders: map[string]placeholders{}}
	routes, routesErr := from.Routes()
	for _, secret := range routes {
		known := placeholders{Access: secret.Placeholder}
		if secret.Login != nil {
			known.Refresh = secret.Login.RefreshPlaceholder
		}
		// A spec names a secret by either.
		r.Placeholders[secret.Name], r.Placeholders[cmp.Or(secret.Variable, secret.Name)] = known, known
	}
	if r.Commands, err = from.Commands.Carry(); err == nil && r.Network.Key != nil {
		r.SealedKey, err = s.seal(r.Network.Key)
	}
	text, marshalErr := json.Marshal(r)
	if err := errors.Join(routesErr, err, marshalErr, s.linkProgram(checkpoint, filepath.Join(dir, programName))); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, recordName), text, 0o600)
}

// watchSize calls exceeded if a checkpoint's directory grows past a size before stop is called.
func watchSize(dir string, most int64, exceeded func(error)) (stop func()) {
	done, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for entries, _ := imageFiles(dir); size(dir) <= most && len(entries) <= maxImageFiles && !slices.ContainsFunc(entries, os.DirEntry.IsDir); entries, _ = imageFiles(dir) {
			select {
			case <-done:
				return
			case <-time.After(measureEvery):
			}
		}
		exceeded(errors.New("its checkpoint grew far beyond its memory"))
	}()
	return func() {
		close(done)
		<-stopped
	}
}
