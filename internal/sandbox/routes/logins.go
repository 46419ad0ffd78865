package routes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/atomicfile"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/flock"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// lockTime bounds both the wait for a login's lock and the time for which a gateway holds it.
const lockTime = gatewaymsg.RefreshTimeout + 5*time.Second

// ownLogins has the tokens of each login that the workload made itself, by the secret's name.
var ownLogins = keeper.Record[login.Tokens]{Name: "_login/", Version: 1}

// Logins keeps the tokens of one sandbox's logins for its gateway. A login's file is read at
// each use, since the host's program or another sandbox may have refreshed it. The zero value
// is ready, and is safe for concurrent use.
type Logins struct {
	unlocks sync.Map // of func(), by the secret's name
}

// LoginEnv is what Logins needs of a sandbox.
type LoginEnv struct {
	Request plan.Request
	Bucket  *keeper.Bucket
	// Hold keeps the sandbox from being removed, and its gateway with it.
	Hold func(context.Context) (release func(), err error)
}

// Do carries out one step of the login of r, and returns the login's tokens. ctx ends with the gateway.
func (ls *Logins) Do(ctx context.Context, env LoginEnv, r *route.Route, step gatewaymsg.LoginRequest) (t login.Tokens, err error) {
	own := ownLogins.At(r.Name)
	switch isOwn := r.Login.File == "" || own.Exists(env.Bucket); {
	case step.Step == gatewaymsg.LoginOwn || step.Step == gatewaymsg.LoginUnlock && isOwn && step.Tokens.Access != "":
		defer env.Bucket.Sync()
		return step.Tokens, own.Save(env.Bucket, step.Tokens)
	case isOwn:
		t, _, _ = own.Load(env.Bucket) // there are none before the workload logs in
		return t, nil
	case step.Step == gatewaymsg.LoginLock:
		err = ls.lock(ctx, env, r)
	case step.Step == gatewaymsg.LoginUnlock:
		defer ls.unlock(r.Name)
	}
	if err == nil {
		err = env.Request.WithOpener(func(opener *caller.Opener) (err error) {
			t, err = updateFile(opener, r.Login, step)
			return err
		})
	}
	if err != nil && step.Step == gatewaymsg.LoginLock {
		ls.unlock(r.Name)
	}
	return t, err
}

// updateFile returns the tokens in a login's file, after saving those of a refresh. If the user
// has logged in again during that refresh, the new login stays.
func updateFile(opener *caller.Opener, l *login.Login, step gatewaymsg.LoginRequest) (login.Tokens, error) {
	text, realPath, err := opener.ReadFile(l.File, login.MaxFileBytes)
	if err != nil {
		return login.Tokens{}, err
	}
	t, err := l.Read(text)
	if err != nil {
		return t, fmt.Errorf("%s: %w", l.File, err)
	}
	if step.Step != gatewaymsg.LoginUnlock || step.Tokens.Access == "" || t.Refresh != step.Replaces {
		return t, nil
	}
	if text, err = l.Write(text, step.Tokens); err != nil {
		return t, err
	}
	dir, _, err := opener.Open(path.Dir(realPath))
	if err != nil {
		return t, err
	}
	defer dir.Close()
	name := pathOf(dir) + "/" + path.Base(realPath)
	old, err := os.Lstat(name)
	if err == nil {
		err = atomicfile.Write(name, text)
	}
	if err != nil {
		return t, fmt.Errorf("cannot save the refreshed login in %s: %w", l.File, cause(err))
	}
	// Only root's write can have changed the owner, and only root may change it back.
	owner := old.Sys().(*syscall.Stat_t)
	_ = os.Lchown(name, int(owner.Uid), int(owner.Gid))
	return step.Tokens, nil
}

// lock takes the lock on the directory of a login's file, which a save replaces. It fails if the
// file could not be saved, since a refresh would then end the user's login.
func (ls *Logins) lock(ctx context.Context, env LoginEnv, r *route.Route) error {
	ls.unlock(r.Name)
	var dir *os.File
	err := env.Request.WithOpener(func(opener *caller.Opener) error {
		place, _, err := opener.Open(path.Dir(r.Login.File))
		if err != nil {
			return err
		}
		defer place.Close()
		if err := unix.Faccessat2(unix.AT_FDCWD, pathOf(place), unix.W_OK, unix.AT_EACCESS); err != nil {
			return fmt.Errorf("a refreshed login could not be saved in %s: %w", place.Name(), err)
		}
		dir, err = os.Open(pathOf(place))
		return cause(err)
	})
	if err != nil {
		return err
	}
	for deadline := time.Now().Add(lockTime); ; {
		if err = flock.Take(dir); !errors.Is(err, unix.EWOULDBLOCK) || ctx.Err() != nil || time.Now().After(deadline) {
			break
		}
	}
	var release func()
	if err == nil {
		release, err = env.Hold(ctx)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("cannot lock the directory of %s: %w", r.Login.File, err), dir.Close())
	}
	held, unlock := context.WithTimeout(ctx, lockTime)
	context.AfterFunc(held, func() {
		_ = dir.Close() // nothing was written
		release()
	})
	ls.unlocks.Store(r.Name, func() { unlock() })
	return nil
}

func (ls *Logins) unlock(name string) {
	if unlock, ok := ls.unlocks.LoadAndDelete(name); ok {
		unlock.(func())()
	}
}

func pathOf(file *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(file.Fd())) }

// cause drops the path of a descriptor from an error.
func cause(err error) error {
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		return e.Err
	}
	return err
}

// readLogin checks a login's file at launch, and sets the login's placeholders. It returns the
// workload's copy of the file.
func readLogin(request plan.Request, r *route.Route, file string) (copied []byte, err error) {
	l := *r.Login
	r.Login = &l
	var text []byte
	var t login.Tokens
	if file != "" {
		if text, l.File, err = request.ReadFile(file, login.MaxFileBytes); err != nil {
			return nil, err
		}
		if t, err = l.Read(text); err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
	}
	if l.RefreshPlaceholder = route.NewPlaceholder(route.Secret(t.Refresh)); r.Placeholder == "" {
		r.Placeholder = route.NewPlaceholder(route.Secret(t.Access))
	}
	if l.Copy == "" {
		return nil, nil
	}
	return l.CopyOf(text, r.Placeholder)
}
