package gvisor

// gVisor stops its processes itself. The host's freezer would interrupt the seccomp notifications by which
// it drives them, and it kills a process whose notification has been withdrawn.

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/backend/gvisor/guestproc"
	"github.com/cordon/cordon/internal/process/keeper"
)

const (
	// surveyPatience is how long a pause waits for the guest's survey.
	surveyPatience = 10 * time.Second
	pauseTimeout   = 2 * time.Minute
)

// pauseRecord, in guestBucket, is there from just before a pause until just after its end.
var pauseRecord = keeper.Record[guestproc.Survey]{Name: "pause", Version: 1}

func (i *instance) loadPause() (_ guestproc.Survey, isPaused bool) {
	p, _, err := pauseRecord.Load(i.sandbox.Bucket.Sub(guestBucket))
	return p, err == nil
}

func (i *instance) Freeze(ctx context.Context) (err error) {
	p, isPaused := i.loadPause()
	if !isPaused && i.sandbox.Spec.HasDisk() {
		asking, cancel := context.WithTimeout(ctx, surveyPatience)
		defer cancel()
		// A guest that does not answer must not be able to prevent a pause.
		p, _ = i.Survey(asking)
	}
	bucket := i.sandbox.Bucket.Sub(guestBucket)
	if err := pauseRecord.Save(bucket, p); err != nil {
		return err
	}
	bucket.Sync()
	i.Pids() // Usage shows this count during the pause.
	i.SetPaused(true)
	return i.changeState(ctx, "pause", "paused")
}

func (i *instance) Thaw(ctx context.Context) error {
	if _, isPaused := i.loadPause(); !isPaused {
		return nil
	}
	if err := i.changeState(ctx, "resume", "running"); err != nil {
		return err
	}
	i.SetPaused(false)
	pauseRecord.Delete(i.sandbox.Bucket.Sub(guestBucket))
	return nil
}

func (i *instance) Terminate(ctx context.Context) error {
	if err := i.Thaw(ctx); err != nil {
		return err
	}
	return i.Guest.Terminate(ctx)
}

// changeState runs the subcommand that leads to a state, unless gVisor is in that already. It is not
// interrupted, and a failure ends the sandbox: either could leave the processes in a state that nobody knows.
func (i *instance) changeState(ctx context.Context, verb, state string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), pauseTimeout)
	defer cancel()
	err := i.runsc(ctx, nil, verb)
	if err == nil || strings.Contains(err.Error(), "in state "+state) {
		return nil
	}
	i.Kill(fmt.Errorf("gVisor did not %s: %w", verb, err))
	return err
}
