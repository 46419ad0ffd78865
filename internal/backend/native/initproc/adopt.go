package initproc

import (
	"context"
	"errors"
	"fmt"

	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

const bucketName = "init"

// Bucket stands for *keeper.Bucket, so that this package need not import package keeper.
type Bucket interface {
	reexec.Bucket
	Delete(name string)
}

// kept is the value that the keeper stores with init.
type kept struct {
	Version int `json:"version"`
}

// Keep hands init to the keeper, so that init outlives the supervisor. Kill undoes that.
func (i *Init) Keep(bucket Bucket) error {
	i.bucketMu.Lock()
	defer i.bucketMu.Unlock()
	select {
	case <-i.lost:
		return i.err
	default:
		i.bucket = bucket
		return i.process.Keep(bucket, bucketName, kept{Version: initmsg.Version})
	}
}

// Adopt returns the init that an earlier supervisor kept, and fails if that init has died. Call
// Recall before any other request. The caller must call Stop.
func Adopt(bucket Bucket) (*Init, error) {
	var record kept
	process, err := reexec.Adopt(bucket, bucketName, &record, ipc.Limits{Bytes: initmsg.MaxReportBytes})
	if err != nil {
		return nil, err
	}
	i := &Init{process: process, bucket: bucket, lost: make(chan struct{})}
	switch {
	case record.Version != initmsg.Version:
		err = fmt.Errorf("init speaks version %d, which this release does not know", record.Version)
	case !process.Alive():
		err = ErrDied
	default:
		return i, nil
	}
	return nil, errors.Join(err, i.Stop())
}

// Recall returns a Command for each of ids that init was ever asked to start, and has init repeat
// its reports on them. Init forgets all other commands.
func (i *Init) Recall(ctx context.Context, ids []uint64) (map[uint64]*Command, error) {
	defer context.AfterFunc(ctx, func() { i.Kill(errors.New("init did not answer the new supervisor")) })()
	commands := make(map[uint64]*Command, len(ids))
	for _, id := range ids {
		commands[id] = i.tracker.expect(i, id)
	}
	// The time serves as a nonce, since no two supervisors ask at the same moment.
	recalled, nonce := make(chan struct{}), uint64(initmsg.Now())
	i.tracker.recalled, i.tracker.nonce, i.tracker.stale = recalled, nonce, true
	go func() { i.Kill(i.receive()) }()
	if err := i.send(&initmsg.Request{Kind: initmsg.RequestRecall, ID: nonce, IDs: ids}); err != nil {
		return nil, err
	}
	select {
	case <-recalled:
	case <-i.lost:
		return nil, i.err
	}
	for _, id := range i.tracker.unknown {
		delete(commands, id)
	}
	return commands, nil
}
