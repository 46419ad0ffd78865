package node

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"

	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/web"
)

func idempotencyOf(idempotencyKey string) string {
	if idempotencyKey == "" {
		return ""
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(idempotencyKey)))
}

// Made returns the sandbox that a key has made here with an Idempotency-Key, or nil if it has none now.
func (n *Node) Made(ctx context.Context, key *keys.Key, idempotencyKey string) (*Sandbox, error) {
	sandboxes, err := n.All(ctx)
	wanted := idempotencyOf(idempotencyKey)
	for _, sandbox := range sandboxes {
		if sandbox.Owner == key.ID && sandbox.Record.Idempotency == wanted {
			if sandbox, err = n.Refresh(ctx, sandbox); err == nil || web.AsError(err).Status != http.StatusNotFound {
				return sandbox, err
			}
			err = nil
		}
	}
	return nil, err
}

// createOnce is Create for a request that its client may repeat. It goes on when the client leaves, for the repeat to find.
func (n *Node) createOnce(ctx context.Context, key *keys.Key, template *Template, options Options) (*Sandbox, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), changeTimeout)
	defer cancel()
	made, err, _ := n.creating.Do(key.ID+options.IdempotencyKey, func() (any, error) {
		sandbox, err := n.Made(ctx, key, options.IdempotencyKey)
		if err != nil {
			return nil, err
		}
		if sandbox == nil {
			return n.create(ctx, key, template, options)
		}
		if sandbox.Paused() || sandbox.Record.Request != options.Record.Request {
			return sandbox, nil
		}
		// cordon-api may have been killed before it had prepared it.
		return sandbox, prepare(ctx, template, sandbox)
	})
	if err != nil {
		return nil, err
	}
	sandbox := made.(*Sandbox)
	if sandbox.Record.Request != options.Record.Request {
		return nil, web.Errorf(http.StatusConflict, "this Idempotency-Key was used for a different request")
	}
	web.NoteIn(ctx).Sandbox = sandbox.ID
	return sandbox, nil
}
