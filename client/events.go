package client

import (
	"context"
	"errors"
	"io"
	"iter"
	"maps"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// Cursor is a position in the event stream: the last sequence number seen, by
// sandbox id.
type Cursor map[string]uint64

// EventOptions says which events are wanted.
type EventOptions struct {
	// Follow waits for new events after those still kept. For one sandbox,
	// the iteration ends after its last event.
	Follow bool
	// Cursor skips what has been seen. If it is not nil, each event advances
	// it, so that the same options resume after a break or an error. Events
	// that are no longer kept arrive as one of the type GAP.
	Cursor Cursor
}

// Events yields the events of every sandbox that the caller can see. An error
// is the last thing it yields.
func (c *Client) Events(ctx context.Context, options EventOptions) iter.Seq2[*cordonv1.Event, error] {
	return c.events(ctx, "", options)
}

// Events yields the sandbox's events. An error is the last thing it yields.
func (s *Sandbox) Events(ctx context.Context, options EventOptions) iter.Seq2[*cordonv1.Event, error] {
	if s.ref == "" {
		// On the wire, no name means every sandbox.
		return func(yield func(*cordonv1.Event, error) bool) {
			yield(nil, invalid("sandbox", "an id or a name is required"))
		}
	}
	return s.client.events(ctx, s.ref, options)
}

func (c *Client) events(ctx context.Context, sandbox string, options EventOptions) iter.Seq2[*cordonv1.Event, error] {
	return func(yield func(*cordonv1.Event, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		req := &cordonv1.WatchEventsRequest{Sandbox: sandbox, Follow: options.Follow, After: maps.Clone(options.Cursor)}
		stream, err := c.rpc.WatchEvents(ctx, req)
		for err == nil {
			var resp *cordonv1.WatchEventsResponse
			if resp, err = stream.Recv(); err != nil {
				break
			}
			event := resp.GetEvent()
			if options.Cursor != nil {
				options.Cursor[event.GetSandboxId()] = event.GetSequence()
			}
			if !yield(event, nil) {
				return
			}
		}
		if !errors.Is(err, io.EOF) {
			yield(nil, c.translate(ctx, err))
		}
	}
}
