package undo

import (
	"context"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// WatchThrough returns a Watcher that asks a supervisor. A sandbox ends soon after its supctl, so
// the Watcher waits a while for that.
func WatchThrough(supervisor *client.Client) Watcher {
	const patience, pause = 5 * time.Second, 20 * time.Millisecond
	return func(ctx context.Context, point string) (running bool, ended time.Time) {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		for {
			found, err := supervisor.List(ctx, &cordonv1.ListRequest{Labels: map[string]string{Label: point}, IncludeEnded: true})
			if err != nil || len(found) == 0 {
				return running, time.Time{}
			}
			if end := found[0].GetEndTime(); end != nil {
				return false, end.AsTime()
			}
			running = true
			time.Sleep(pause)
		}
	}
}
