package envd

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"time"

	"google.golang.org/protobuf/proto"

	envdv1 "github.com/cordon/cordon/gen/envd/v1"
	"github.com/cordon/cordon/internal/remote/access"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// Each watch is a process, and all keys share the supervisor's limit on them.
	watchesPerSandbox = 16
	watchesPerKey     = 128
	// A watcher that is polled holds at most maxUnread bytes of events, and ends after watcherLife without a poll.
	maxUnread   = 2 << 20
	watcherLife = 10 * time.Minute
)

// watch starts a watch that lasts as long as ctx. The caller calls release once it has ended.
func (c *call) watch(ctx context.Context, req *envdv1.WatchRequest) (next func() ([]*envdv1.FileEvent, error), release func(), _ error) {
	name, err := c.directory(ctx, req.GetPath())
	if err != nil {
		return nil, nil, err
	}
	inSandbox, ok := c.watches.Take("sandbox "+c.sandbox.ID, watchesPerSandbox)
	if !ok {
		return nil, nil, web.Errorf(http.StatusTooManyRequests, "the sandbox has %d watches, which is the most", watchesPerSandbox)
	}
	ofKey, ok := c.watches.Take("key "+c.sandbox.Owner, watchesPerKey)
	if !ok {
		inSandbox()
		return nil, nil, web.Errorf(http.StatusTooManyRequests, "this key has %d watches, which is the most", watchesPerKey)
	}
	release = func() {
		inSandbox()
		ofKey()
	}
	receive, err := c.root.WatchFiles(ctx, name, req.GetRecursive())
	if err != nil {
		release()
		return nil, nil, err
	}
	return func() (events []*envdv1.FileEvent, _ error) {
		batch, err := receive()
		for _, e := range batch {
			event := &envdv1.FileEvent{Name: text(e.GetName()), Type: envdv1.EventType(e.GetType())}
			if req.GetIncludeEntry() && e.GetInfo() != nil {
				event.Entry = c.entry(ctx, e.GetInfo())
			}
			events = append(events, event)
		}
		return events, err
	}, release, nil
}

func (c *call) watchDir(ctx context.Context, req *envdv1.WatchRequest, out *sender[envdv1.WatchDirResponse]) error {
	next, release, err := c.watch(ctx, req)
	if err != nil {
		return err
	}
	defer release()
	out.send(&envdv1.WatchDirResponse{Kind: &envdv1.WatchDirResponse_Start{Start: &envdv1.Empty{}}})
	out.keepAlive(c.header, &envdv1.WatchDirResponse{Kind: &envdv1.WatchDirResponse_Keepalive{Keepalive: &envdv1.Empty{}}})
	for {
		events, err := next()
		if err != nil {
			return err
		}
		for _, event := range events {
			out.send(&envdv1.WatchDirResponse{Kind: &envdv1.WatchDirResponse_Filesystem{Filesystem: event}})
		}
	}
}

// watcher is a watch whose client polls it. Service.mu guards its events and its error.
type watcher struct {
	sandbox string
	stop    context.CancelFunc
	expiry  *time.Timer
	events  []*envdv1.FileEvent
	size    int
	// err is why it has ended.
	err error
}

func (c *call) createWatcher(ctx context.Context, req *envdv1.WatchRequest) (*envdv1.Watcher, error) {
	life, stop := context.WithCancel(c.open)
	detach := context.AfterFunc(ctx, stop)
	next, release, err := c.watch(life, req)
	if detach(); err != nil {
		stop()
		return nil, err
	}
	id, w := rand.Text(), &watcher{sandbox: c.sandbox.ID, stop: stop, expiry: time.AfterFunc(watcherLife, stop)}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open.Err() != nil {
		release()
		return nil, c.open.Err()
	}
	c.watchers[id] = w
	c.running.Go(func() {
		defer release()
		for c.collect(w, next) {
		}
		// Its client has yet to hear why it ended, unless the sandbox has gone.
		if _, err := access.Running(life, c.node, c.sandbox, false); errors.Is(err, access.ErrGone) {
			stop()
		}
		<-life.Done()
		w.expiry.Stop()
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.watchers, id)
	})
	return &envdv1.Watcher{WatcherId: id}, nil
}

// collect waits for a watcher's next events, and reports whether there can be more.
func (s *Service) collect(w *watcher, next func() ([]*envdv1.FileEvent, error)) bool {
	events, err := next()
	s.mu.Lock()
	defer s.mu.Unlock()
	w.events, w.err = append(w.events, events...), err
	for _, event := range events {
		const overhead = 100
		if w.size += overhead + proto.Size(event); w.size > maxUnread {
			w.err = web.Errorf(http.StatusTooManyRequests, "events came faster than they were fetched, and the watcher has ended")
		}
	}
	return w.err == nil
}

// watcher returns one of the call's sandbox. The caller holds mu.
func (c *call) watcher(id string) (*watcher, error) {
	if w := c.watchers[id]; w != nil && w.sandbox == c.sandbox.ID {
		return w, nil
	}
	return nil, web.Errorf(http.StatusNotFound, "there is no watcher %.64q: it was removed, was not polled for %v, or the server has restarted", id, watcherLife)
}

func (c *call) watcherEvents(_ context.Context, req *envdv1.Watcher) (*envdv1.WatcherEvents, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	w, err := c.watcher(req.GetWatcherId())
	if err != nil {
		return nil, err
	} else if len(w.events) == 0 && w.err != nil {
		w.stop()
		return nil, w.err
	}
	resp := &envdv1.WatcherEvents{Events: w.events}
	w.events, w.size = nil, 0
	w.expiry.Reset(watcherLife)
	return resp, nil
}

func (c *call) removeWatcher(_ context.Context, req *envdv1.Watcher) (*envdv1.Empty, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	w, err := c.watcher(req.GetWatcherId())
	if err != nil {
		return nil, err
	}
	w.stop()
	delete(c.watchers, req.GetWatcherId())
	return &envdv1.Empty{}, nil
}
