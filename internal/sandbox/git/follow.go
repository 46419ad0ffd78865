package git

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/reexec"
)

const (
	// followPoll is how often the helper looks for changes, and restartPause how long one that has failed stays down.
	followPoll   = 200 * time.Millisecond
	restartPause = 5 * time.Second
	// roundWait is how long a command waits for a round. The round then goes on without it.
	roundWait = 10 * time.Second
)

// roundRequest asks for a round. answer has room for the one message that it gets.
type roundRequest struct {
	gitmsg.Round
	answer chan advice.Message
}

// SyncBeforeCommand lets a command that is about to start see what the host has done in git.
func (d *Dirs) SyncBeforeCommand(life context.Context) {
	_ = d.sync(life, gitmsg.Round{Boundary: true}) // SyncAfterCommand reports whatever is still wrong then.
}

// SyncAfterCommand brings a command's work to the host, and returns what could not be carried, if that is news.
func (d *Dirs) SyncAfterCommand(life context.Context) advice.Message {
	return d.sync(life, gitmsg.Round{Boundary: true, Report: true})
}

func (d *Dirs) sync(life context.Context, round gitmsg.Round) advice.Message {
	if !d.InStep() {
		return advice.Message{}
	}
	request, overdue := roundRequest{round, make(chan advice.Message, 1)}, time.After(roundWait)
	for rounds := d.rounds; ; {
		select {
		case rounds <- request:
			rounds = nil
		case message := <-request.answer:
			return message
		case <-life.Done():
			return advice.Message{} // Finish does the rest.
		case <-overdue:
			return advice.Message{Text: "the sandbox's work in git is still on its way to the host"}
		}
	}
}

// Follow keeps the sandbox's git directories and the host's in step, until stop is called or ctx ends.
// A helper does that, whenever it is asked, and may be killed at any moment.
func (d *Dirs) Follow(ctx context.Context) (stop func()) {
	if !d.InStep() {
		return func() {}
	}
	d.startFollowing()
	context.AfterFunc(ctx, d.stopFollowing)
	return d.stopFollowing
}

// startFollowing starts the helper, unless that has been done or none is needed.
func (d *Dirs) startFollowing() {
	if !d.InStep() || d.stopFollowing != nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for f := (follower{Dirs: d}); ctx.Err() == nil; {
			// A helper that has been working is replaced at once, and the next one takes over its round.
			if err := f.runHelper(ctx); ctx.Err() == nil && !f.worked {
				d.store.host.Log.Warn("cannot keep a sandbox's git in step; will try again", "sandbox", filepath.Base(d.dir), "error", err)
				f.answer(advice.Sprintf("git is not in step with the sandbox's yet: %.1000v", err))
				f.await(ctx, restartPause)
			}
		}
	})
	d.stopFollowing = func() {
		cancel()
		running.Wait()
	}
}

// follower is the state of one call of Follow.
type follower struct {
	*Dirs
	// request is the round that is due or under way. That of a tick has no answer.
	request roundRequest
	// worked says that the latest helper has finished a round.
	worked bool
}

// await waits for a request, or until it is time for a tick.
func (f *follower) await(ctx context.Context, tick time.Duration) {
	select {
	case f.request = <-f.rounds:
	case <-time.After(tick):
	case <-ctx.Done():
	}
}

func (f *follower) answer(message advice.Message) {
	if f.request.answer != nil {
		f.request.answer <- message
	}
	f.request = roundRequest{}
}

// runHelper starts a helper, and passes it the requests until it fails. It holds the directory's
// lock whenever the helper is at work. If ctx ends between two rounds, it leaves the helper on standby.
func (f *follower) runHelper(ctx context.Context) error {
	f.worked = false
	g := f.takeGroup()
	if g == nil {
		g = f.store.newGroup(f.owner.UID)
	}
	child := g.take()
	var given access
	err := f.locked(ctx, func(ctx context.Context) (err error) {
		if given, err = f.setUp(ctx, g, child); err == nil {
			// The first round serves a command that is waiting by now.
			if f.request.answer == nil {
				select {
				case f.request = <-f.rounds:
				default:
				}
			}
			err = f.round(ctx, child)
		}
		return err
	})
	for err == nil {
		if f.await(ctx, followPoll); ctx.Err() != nil {
			g.keep(child, given)
			f.group.Store(g)
			return nil //nolint:nilerr // The sandbox's end is no failure.
		}
		err = f.locked(ctx, func(ctx context.Context) error { return f.round(ctx, child) })
	}
	child.Stop()
	g.close()
	return err
}

// locked runs work with the directory's lock, for a bounded time.
func (f *follower) locked(ctx context.Context, work func(context.Context) error) error {
	unlock, err := f.store.lock(ctx, f.dir)
	if err != nil {
		return err
	}
	defer unlock()
	ctx, cancel := context.WithTimeoutCause(ctx, exportTimeout, errors.New("it takes too long"))
	defer cancel()
	return work(ctx)
}

// setUp gives a new helper its tasks, and returns what it has been given of the first repository.
func (f *follower) setUp(ctx context.Context, g *group, child *reexec.Begun) (first access, _ error) {
	r, err := f.store.newRun(g, f.owner, f.dir, gitmsg.Follow, false)
	if err != nil {
		return first, err
	}
	defer r.close()
	// The workload's user owns the bases, and the launch has checked that it owns the repositories too.
	user, err := helperUser(f.owner, r.bases)
	if err != nil {
		return first, err
	}
	sent := 0
	err = r.converse(ctx, child, gitmsg.Request{User: user, Follow: len(r.record.Repositories)}, nil, func(_ *gitmsg.Reply, send reexec.Send) (bool, error) {
		if sent == len(r.record.Repositories) {
			return true, nil
		}
		given, err := r.sendTask(sent, send)
		if sent++; sent == 1 {
			first = given
		}
		return false, err
	})
	first.user = user
	return first, err
}

// round has the helper run the round that is due, and answers its request.
func (f *follower) round(ctx context.Context, child *reexec.Begun) error {
	reply, err := ask(ctx, child, f.request.Round)
	if err != nil {
		return err
	}
	if reply.Synced == nil || len(reply.Synced.Notices) > gitmsg.MaxSyncNotices {
		return errBadReply
	}
	f.worked = true
	f.answer(describeRound(reply.Synced, filepath.Base(f.dir)))
	return nil
}

// sendTask gives a helper that is to keep the directories in step its task for repository n.
func (r *run) sendTask(n int, send reexec.Send) (access, error) {
	var to destination
	defer to.close()
	task, repository := r.task, r.record.Repositories[n]
	task.Dir = strconv.Itoa(n)
	given, err := r.openHost(&to, &task, repository)
	if err == nil {
		err = r.mountFor(&task, &to, given.user, n == 0)
	}
	switch {
	case err == nil:
		return given, send(task, to.mounts...)
	case n == 0:
		return given, fmt.Errorf("%s: %w", repository.Worktree, err)
	}
	// A submodule that is gone must not hold back the others. The sandbox's end says so, if it matters.
	return given, send(gitmsg.Task{})
}

func describeRound(synced *gitmsg.Synced, id string) advice.Message {
	for i, text := range synced.Notices {
		synced.Notices[i] = events.Escape(gitmsg.OneLine(text))
	}
	text := strings.Join(synced.Notices, "; ")
	if synced.Diverged {
		return advice.Sprintf("%.4000s; %w says how to merge", text, advice.Call("ExportGit", id))
	}
	return advice.Sprintf("%.4000s", text)
}
