package routes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/flock"
	"github.com/cordon/cordon/internal/process/keeper"
)

// lockTime bounds both the wait for a login's lock and the time for which a gateway holds it.
const lockTime = gatewaymsg.RefreshTimeout + 5*time.Second

// lockRecords has each lock that is held, with its two descriptors, by the secret's name. The
// keeper's copy of the first keeps the lock through a restart.
var lockRecords = keeper.Record[lockedFile]{Name: "_lock/", Version: 1}

type lockedFile struct {
	// Name is the name of the login's file in its directory.
	Name string `json:"name"`
}

// next returns the name of the file that is to replace it.
func (f lockedFile) next() string { return "." + f.Name + ".cordon" }

// A loginLock is the right to refresh a login, with room on the disk for the result.
type loginLock struct {
	lockedFile
	// dir is the file's directory, which is locked since a save replaces the file. room is the next file.
	dir, room *os.File
	// release ends the lock. Only its first call counts.
	release func()
}

// lock takes a login's lock. It fails if the file could not be saved, since a refresh would then
// end the user's login.
func (ls *Logins) lock(ctx context.Context, env LoginEnv, r *route.Route) (*loginLock, error) {
	ls.unlock(r.Name)
	l := &loginLock{lockedFile: lockedFile{path.Base(r.Login.File)}}
	err := env.Request.WithOpener(func(opener *caller.Opener) error {
		place, _, err := opener.Open(path.Dir(r.Login.File))
		if err == nil {
			defer place.Close()
			l.dir, err = openIn(place, ".", unix.O_RDONLY|unix.O_DIRECTORY)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(lockTime); ; {
		if err = flock.Take(l.dir); !errors.Is(err, unix.EWOULDBLOCK) || ctx.Err() != nil || time.Now().After(deadline) {
			break
		}
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot lock the directory of %s: %w", r.Login.File, err), l.dir.Close())
	}
	if err = env.Request.WithOpener(func(*caller.Opener) error { return l.reserve() }); err != nil {
		err = fmt.Errorf("a refreshed login could not be saved in %s: %w", path.Dir(r.Login.File), err)
	} else if err = lockRecords.At(r.Name).Save(env.Bucket, l.lockedFile, l.dir, l.room); err == nil {
		env.Bucket.Sync()
		err = ls.keep(ctx, env, r.Name, l)
	}
	if err != nil {
		l.end(env, r.Name)
	}
	return l, err
}

// end removes the next file, unless it has been renamed, and unlocks the directory.
func (l *loginLock) end(env LoginEnv, name string) {
	_ = env.Request.WithOpener(func(*caller.Opener) error { return unix.Unlinkat(int(l.dir.Fd()), l.next(), 0) })
	lockRecords.At(name).Delete(env.Bucket)
	_, _, _ = unix.Flock(int(l.dir.Fd()), unix.LOCK_UN), l.dir.Close(), l.room.Close() // what matters has been synced
}

// keep holds the sandbox until a lock is released, as it is after lockTime or at the end of ctx.
func (ls *Logins) keep(ctx context.Context, env LoginEnv, name string, l *loginLock) error {
	unhold, err := env.Hold(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, lockTime)
	l.release = sync.OnceFunc(func() {
		defer unhold()
		defer cancel()
		l.end(env, name)
		ls.locks.CompareAndDelete(name, l)
	})
	ls.locks.Store(name, l)
	context.AfterFunc(ctx, l.release)
	return nil
}

func (ls *Logins) unlock(name string) {
	if l, ok := ls.locks.Load(name); ok {
		l.(*loginLock).release()
	}
}

// Adopt takes over the locks that an earlier supervisor held.
func (ls *Logins) Adopt(env LoginEnv) error {
	for _, name := range lockRecords.Keys(env.Bucket) {
		locked, files, err := lockRecords.At(name).Load(env.Bucket)
		if err != nil || len(files) != 2 {
			return errors.Join(fmt.Errorf("the lock of the login %s is lost", name), err)
		}
		if err := ls.keep(context.Background(), env, name, &loginLock{lockedFile: locked, dir: files[0], room: files[1]}); err != nil {
			return err
		}
	}
	return nil
}

// reserve makes the next file, as large as a login's can be. It runs with the caller's rights.
func (l *loginLock) reserve() (err error) {
	_ = unix.Unlinkat(int(l.dir.Fd()), l.next(), 0) // only a crash leaves one
	if l.room, err = openIn(l.dir, l.next(), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL); err != nil {
		return err
	}
	_, err = l.room.Write(make([]byte, login.MaxFileBytes))
	return errors.Join(err, l.room.Sync())
}

// replace puts text in the place of the login's file. It runs with the caller's rights.
func (l *loginLock) replace(text []byte) error {
	var old unix.Stat_t
	dir := int(l.dir.Fd())
	if unix.Fstatat(dir, l.Name, &old, unix.AT_SYMLINK_NOFOLLOW) == nil {
		_ = l.room.Chown(int(old.Uid), int(old.Gid)) // only root's file can have another owner, and only root may change that
	}
	_, err := l.room.WriteAt(text, 0)
	if err = errors.Join(err, l.room.Truncate(int64(len(text))), l.room.Sync()); err == nil {
		err = unix.Renameat(dir, l.next(), dir, l.Name)
	}
	return errors.Join(err, l.dir.Sync())
}

func openIn(dir *os.File, name string, flags int) (*os.File, error) {
	fd, err := unix.Openat(int(dir.Fd()), name, flags|unix.O_CLOEXEC|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}
