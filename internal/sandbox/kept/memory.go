package kept

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/memory"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

// Contents says whether a snapshot has a sandbox's processes too.
type Contents struct {
	FilesOnly bool
	// Running saves the memory of a sandbox that runs. It is nil if that cannot be saved.
	Running memory.Saver
}

// HasMemory reports whether processes are stored here.
func (d *directory) HasMemory() bool { return memory.Exists(d.path) }

// LoadMemory is [memory.Store.Load].
func (d *directory) LoadMemory(sp *spec.Spec, offer advice.Message) (*memory.Saved, error) {
	return d.store.Memory.Load(d.path, sp, offer)
}

// saveMemory writes a checkpoint into the directory, within its owner's quota.
func (d *directory) saveMemory(ctx context.Context, sandbox string, save memory.Saver) (proceed func(), _ error) {
	room := func(need int64) (int64, error) { return d.store.host.Pool.Room(d.path, d.caller(), need) }
	proceed, err := save(ctx, d.path, room)
	if errors.Is(err, memory.ErrNoRoom) || errors.Is(err, unix.ENOSPC) {
		left, _ := room(0) // It serves only the message.
		err = noRoom("", fmt.Sprint("the memory of sandbox ", sandbox), left)
	}
	return proceed, err
}

// Suspend saves the memory of a sandbox that is about to stop, for Close to keep. The caller ends the run, and then calls proceed.
func (d *Disk) Suspend(ctx context.Context, save memory.Saver) (proceed func(), _ error) {
	slot, err := d.store.copies.Wait(ctx, quota.Request{UID: d.owner, Limit: 1})
	if err != nil {
		return nil, err
	}
	defer slot.Release()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.mount == nil {
		return nil, errdefs.New(errdefs.SandboxNotRunning, "", "sandbox %s has stopped", d.ID)
	}
	if proceed, err = d.saveMemory(ctx, d.ID, save); err != nil {
		return nil, err
	}
	if err := memory.Sync(d.path); err != nil {
		proceed()
		return nil, errors.Join(err, memory.Abandon(d.path))
	}
	d.suspended = true
	return proceed, nil
}

// SettleMemory is for a run that has begun, whose files no longer fit an earlier checkpoint. It
// deletes that, unless the run has been suspended, in which case Close keeps it. d may be nil.
func (d *Disk) SettleMemory(suspended bool) error {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if suspended {
		d.suspended = !d.HasMemory()
		return nil
	}
	return errors.Join(memory.Remove(d.path), memory.Abandon(d.path))
}
