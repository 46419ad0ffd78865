package node

import (
	"context"
	"errors"
	"net/http"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/web"
)

// changeTimeout bounds a change, which goes on when its client leaves.
const changeTimeout = 10 * time.Minute

// lifetime returns one that ends after timeout. The supervisor enforces it, even while cordon-api is not running.
func lifetime(key *keys.Key, timeout time.Duration, then OnTimeout, savesMemory bool) (*cordonv1.Lifetime, error) {
	if timeout < 0 || timeout > key.MaxTimeout {
		return nil, web.Invalid("timeout must be from 0 to this key's %d seconds (max_timeout)", key.MaxTimeout/time.Second)
	}
	life := &cordonv1.Lifetime{EndTime: timestamppb.New(time.Now().Add(timeout))}
	switch {
	case then == Kill:
		life.EndAction = cordonv1.EndAction_END_ACTION_TEARDOWN
	case then == Pause && savesMemory:
		life.EndAction = cordonv1.EndAction_END_ACTION_SUSPEND
	case then == Pause:
		life.EndAction = cordonv1.EndAction_END_ACTION_PAUSE
	}
	return life, nil
}

// change calls apply with the sandbox as it is once no other request is changing it, and
// returns it as it is afterwards. A change of several steps is never left half made.
func (n *Node) change(ctx context.Context, sandbox *Sandbox, apply func(context.Context, *Sandbox) error) (*Sandbox, error) {
	select {
	case sandbox.entry.turn <- struct{}{}:
		defer func() { <-sandbox.entry.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), changeTimeout)
	defer cancel()
	now, err := n.Settled(ctx, sandbox)
	if err != nil {
		return nil, err
	}
	if err := apply(ctx, now); err != nil {
		return nil, err
	}
	return n.Refresh(ctx, sandbox)
}

// Settled returns a sandbox once it is neither starting nor ending. One that has timed
// out is on its way to being stopped or gone, and only the end says which.
func (n *Node) Settled(ctx context.Context, sandbox *Sandbox) (*Sandbox, error) {
	for {
		now, err := n.Refresh(ctx, sandbox)
		if err != nil || now.Paused() || now.Info.GetState() == cordonv1.SandboxState_SANDBOX_STATE_RUNNING {
			return now, err
		}
		select {
		case <-time.After(20 * time.Millisecond):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Kill removes a sandbox with its files.
func (n *Node) Kill(ctx context.Context, sandbox *Sandbox) error {
	_, err := sandbox.Box.Teardown(ctx)
	if err != nil && !errors.Is(err, client.ErrSandboxNotFound) {
		return err
	}
	n.forget(sandbox.Info.GetId())
	return nil
}

// SetTimeout has a running sandbox's time be up after timeout.
func (n *Node) SetTimeout(ctx context.Context, key *keys.Key, sandbox *Sandbox, timeout time.Duration) error {
	_, err := n.change(ctx, sandbox, func(ctx context.Context, now *Sandbox) error {
		if now.Paused() {
			return web.Errorf(http.StatusConflict, "the sandbox is paused, and has no timeout; connect to it with one")
		}
		return setTimeout(ctx, key, now, timeout)
	})
	return err
}

func setTimeout(ctx context.Context, key *keys.Key, sandbox *Sandbox, timeout time.Duration) error {
	life, err := lifetime(key, timeout, sandbox.Record.OnTimeout, sandbox.SavesMemory())
	if err == nil {
		_, err = sandbox.Box.Update(ctx, &cordonv1.UpdateSandboxRequest{Lifetime: life})
	}
	return err
}

// Pause pauses a running sandbox. With memory its processes go on afterwards: they are
// written to disk if its kernel can do that, and otherwise frozen.
func (n *Node) Pause(ctx context.Context, sandbox *Sandbox, memory bool) error {
	_, err := n.change(ctx, sandbox, func(ctx context.Context, now *Sandbox) error {
		switch {
		case now.Paused():
			return web.Errorf(http.StatusConflict, "the sandbox is paused already")
		case memory && !now.SavesMemory():
			return now.Box.Pause(ctx)
		}
		_, err := now.Box.StopWith(ctx, &cordonv1.StopSandboxRequest{FilesOnly: !memory})
		return ExplainMemory(err, `pause({mode: "filesystem"})`)
	})
	return err
}

// Connect resumes a sandbox if it is paused, without memory from its files alone, and sees that it has timeout left.
func (n *Node) Connect(ctx context.Context, key *keys.Key, sandbox *Sandbox, timeout time.Duration, memory bool) (_ *Sandbox, resumed bool, err error) {
	sandbox, err = n.change(ctx, sandbox, func(ctx context.Context, now *Sandbox) error {
		if resumed = now.Paused(); resumed {
			return n.resume(ctx, key, now, timeout, memory)
		}
		if time.Until(now.EndTime()) >= timeout {
			return nil
		}
		return setTimeout(ctx, key, now, timeout)
	})
	return sandbox, resumed, err
}

func (n *Node) resume(ctx context.Context, key *keys.Key, sandbox *Sandbox, timeout time.Duration, memory bool) error {
	if err := setTimeout(ctx, key, sandbox, timeout); err != nil {
		return err
	}
	if sandbox.frozen() && memory {
		if err := fitCeiling(ctx, key, sandbox); err != nil {
			return err
		}
		return sandbox.Box.Resume(ctx)
	}
	if sandbox.frozen() {
		if _, err := sandbox.Box.StopWith(ctx, &cordonv1.StopSandboxRequest{FilesOnly: true}); err != nil {
			return err
		}
	}
	// Saved processes go on at once, so the ceiling must be in force by then.
	policy, err := sandbox.policyUnder(key)
	if err != nil {
		return err
	}
	if _, err := sandbox.Box.Start(ctx, &cordonv1.StartSandboxRequest{FilesOnly: !memory, Network: networkOf(policy)}); err != nil {
		return ExplainMemory(err, `connect({onResume: "reboot"})`)
	}
	if err := fitCeiling(ctx, key, sandbox); err != nil {
		return err
	}
	return boot(ctx, sandbox)
}

// Wake is for a request that has found a sandbox not running. It resumes one that has
// AutoResume, and returns it if it runs now. Otherwise the error has the status 404 if it has gone, and 409 if it stays paused.
func (n *Node) Wake(ctx context.Context, sandbox *Sandbox) (*Sandbox, error) {
	return n.change(ctx, sandbox, func(ctx context.Context, now *Sandbox) error {
		key := n.Keys.ByID(now.Owner)
		switch {
		case !now.Paused():
			return nil
		case !now.Record.AutoResume || key == nil:
			return web.Errorf(http.StatusConflict, "the sandbox is paused; connect to it to resume it")
		}
		return n.resume(ctx, key, now, min(now.Record.Timeout, key.MaxTimeout), true)
	})
}
