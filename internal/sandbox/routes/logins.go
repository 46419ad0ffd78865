package routes

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// ownLogins has the tokens of each login that the workload made itself, by the secret's name.
var ownLogins = keeper.Record[login.Tokens]{Name: "_login/", Version: 1}

// Logins keeps the tokens of one sandbox's logins for its gateway. A login's file is read at
// each use, since the host's program or another sandbox may have refreshed it. The zero value
// is ready, and is safe for concurrent use.
type Logins struct {
	locks sync.Map // of *loginLock, by the secret's name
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
		if _, err = ls.lock(ctx, env, r); err != nil {
			return t, err
		}
	case step.Step == gatewaymsg.LoginUnlock && step.Tokens.Access != "":
		// If this fails the lock stays, so that nobody spends the old token while the gateway tries again.
		if err := ls.save(ctx, env, r, step); err != nil {
			return t, fmt.Errorf("cannot save the refreshed login in %s: %w", r.Login.File, err)
		}
	}
	if _, t, err = readTokens(env.Request, r.Login); step.Step == gatewaymsg.LoginUnlock || step.Step == gatewaymsg.LoginLock && err != nil {
		ls.unlock(r.Name)
	}
	return t, err
}

// readTokens returns a login's file, and the tokens in it.
func readTokens(request plan.Request, l *login.Login) (text []byte, t login.Tokens, err error) {
	if text, _, err = request.ReadFile(l.File, login.MaxFileBytes); err != nil {
		return nil, t, err
	}
	if t, err = l.Read(text); err != nil {
		return nil, t, fmt.Errorf("%s: %w", l.File, err)
	}
	return text, t, nil
}

// save writes the tokens of a refresh to the login's file. If the user has logged in again
// during that refresh, the new login stays.
func (ls *Logins) save(ctx context.Context, env LoginEnv, r *route.Route, step gatewaymsg.LoginRequest) (err error) {
	held, _ := ls.locks.Load(r.Name)
	lock, _ := held.(*loginLock)
	if lock == nil {
		if lock, err = ls.lock(ctx, env, r); err != nil {
			return err
		}
	}
	text, old, err := readTokens(env.Request, r.Login)
	if err != nil || old.Refresh != step.Replaces {
		return err
	}
	if text, err = r.Login.Write(text, step.Tokens); err != nil {
		return err
	}
	return env.Request.WithOpener(func(*caller.Opener) error { return lock.replace(text) })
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
	r.Placeholder = cmp.Or(r.Placeholder, route.NewPlaceholder(route.Secret(t.Access)))
	l.RefreshPlaceholder = cmp.Or(l.RefreshPlaceholder, route.NewPlaceholder(route.Secret(t.Refresh)))
	if l.Copy == "" {
		return nil, nil
	}
	return l.CopyOf(text, r.Placeholder)
}
