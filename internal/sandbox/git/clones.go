package git

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/jpillora/backoff"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	// clonesPoll is how often a sandbox is checked for having cloned a submodule.
	clonesPoll = time.Second
	// maxAttachPause is the longest time between two searches for clones, once there is one.
	maxAttachPause = 30 * time.Second
)

// WatchClones makes an empty repository on the host for each submodule that the workload
// clones, until stop is called or ctx ends. The clone's .git file points to that repository,
// and git status on the host fails without it.
func (d *Dirs) WatchClones(ctx context.Context) (stop func()) {
	if !d.HandsBack() || !d.inPlace {
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if err := d.pollClones(ctx); err != nil && ctx.Err() == nil {
			d.store.host.Log.Warn("cannot watch a sandbox's submodules", "sandbox", filepath.Base(d.dir), "error", err)
		}
	})
	return func() {
		cancel()
		watcher.Wait()
	}
}

func (d *Dirs) pollClones(ctx context.Context) error {
	ticker := time.NewTicker(clonesPoll)
	defer ticker.Stop()
	ticked := func() bool {
		select {
		case <-ticker.C:
			return true
		case <-ctx.Done():
			return false
		}
	}
	// Many sandboxes end before the first tick, and then nothing need be opened.
	if !ticked() {
		return nil
	}
	record, err := readRecord(d.dir)
	if err != nil {
		return err
	}
	dirs, bases, err := d.store.host.openWorkFiles(d.dir)
	if err != nil {
		return err
	}
	defer ipc.CloseAll(ipc.Files{dirs, bases})
	var last int64
	// A clone may be slow, or lie deep in another, so the search is repeated, ever less often.
	pause := backoff.Backoff{Min: clonesPoll, Max: maxAttachPause}
	for wait := time.Duration(0); ; wait -= clonesPoll {
		if stamp := clonesStamp(dirs, len(record.Repositories)); stamp != last {
			last, wait = stamp, 0
			pause.Reset()
		}
		if last != 0 && wait <= 0 {
			wait = pause.Duration()
			d.attachClones(ctx)
		}
		if !ticked() {
			return nil
		}
	}
}

func (d *Dirs) attachClones(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, teardownTimeout)
	defer cancel()
	if unlock, err := d.store.lock(ctx, d.dir); err == nil {
		defer unlock()
		_, _ = d.store.apply(ctx, d.owner, d.dir, gitmsg.Attach, false) // The export reports a failure that persists.
	}
}

// clonesStamp returns zero while none of count repositories has a clone, and a new value
// when git begins another. It looks at times only, and reads nothing that the workload wrote.
func clonesStamp(dirs *os.File, count int) (stamp int64) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS}
	for n := range count {
		for _, name := range []string{"modules", "config"} {
			fd, err := unix.Openat2(int(dirs.Fd()), fmt.Sprint(n, "/", name), &how)
			if err != nil {
				break
			}
			var stat unix.Stat_t
			// The helper gives the time zero to what it makes for the host's own submodules.
			if unix.Fstat(fd, &stat) == nil && stat.Mtim.Sec != 0 {
				stamp += stat.Ctim.Nano()
			}
			_ = unix.Close(fd)
		}
	}
	return stamp
}
