// Package node is cordon-api's view of its own supervisor: which sandboxes each key has, and
// their life cycles in E2B's terms. All of that is stored in the sandboxes' labels and
// annotations, so a restart loses none of it. It needs no privilege.
package node

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/web"
	"golang.org/x/sync/singleflight"
)

// The labels of all that cordon-api makes. Every key is one caller to the supervisor, so
// only OwnerLabel keeps them apart.
const (
	// OwnerLabel holds the key's id. The supervisor lets no one key take all the room for disks.
	OwnerLabel = spec.TenantLabel
	// KeyLabel holds the key's name, for people.
	KeyLabel = "cordon-api/key"
)

// IDLength is the length of an id without its node's tag.
const IDLength = 16

// Node is one supervisor. Its exported fields are set before its first use.
type Node struct {
	Client *client.Client
	Keys   *keys.Set
	Log    *slog.Logger
	// Tag ends each id that this node gives out. It is empty outside a fleet.
	Tag string
	// Domain, unless empty, is the name beneath which ports have host names.
	Domain string
	// Draining makes the node refuse new sandboxes, with 503.
	Draining atomic.Bool

	mu sync.Mutex
	// known caches the sandboxes, by the supervisor's id. Run drops those that have ended.
	known map[string]*entry
	// reserved counts the launches under way, by key id.
	reserved map[string]int
	// creating has the creations under way that have an Idempotency-Key.
	creating singleflight.Group
	// listed says that known has been filled once.
	listed bool
	// unwell is why the last list of all the sandboxes failed.
	unwell error
}

// entry is what is held of one sandbox between requests.
type entry struct {
	// latest and seen are guarded by the node's mu.
	latest *Sandbox
	seen   time.Time
	// turn is held by the request that is changing the sandbox.
	turn    chan struct{}
	history history
}

// NotFound is the error for a sandbox that does not exist, has ended, or is another key's.
func NotFound(id string) error {
	return web.Errorf(http.StatusNotFound, "there is no sandbox %.64q: it was killed, or has timed out", id)
}

// local returns the supervisor's id for one of this node's. Nothing but an id may
// reach the supervisor, which would also take a name or a prefix.
func (n *Node) local(id string) (string, bool) {
	local, ours := strings.CutSuffix(id, n.Tag)
	return local, ours && len(local) == IDLength && strings.Trim(local, "0123456789abcdef") == ""
}

// Lookup returns a sandbox of any key's, as it was when last read. The caller must
// check a token before it uses or reveals it.
func (n *Node) Lookup(ctx context.Context, id string) (*Sandbox, error) {
	local, ok := n.local(id)
	if !ok {
		return nil, NotFound(id)
	}
	n.mu.Lock()
	var sandbox *Sandbox
	if known := n.known[local]; known != nil {
		sandbox = known.latest
	}
	n.mu.Unlock()
	if sandbox == nil {
		var err error
		if sandbox, err = n.read(ctx, local); err != nil {
			return nil, err
		}
	}
	if sandbox.Record.Unlisted {
		return nil, NotFound(id)
	}
	return sandbox, nil
}

// Get returns one of a key's sandboxes, as it is now.
func (n *Node) Get(ctx context.Context, key *keys.Key, id string) (*Sandbox, error) {
	sandbox, err := n.Lookup(ctx, id)
	if err != nil {
		return nil, err
	}
	if sandbox.Owner != key.ID {
		return nil, NotFound(id)
	}
	web.NoteIn(ctx).Sandbox = id
	return n.Refresh(ctx, sandbox)
}

// Refresh returns a sandbox as it is now.
func (n *Node) Refresh(ctx context.Context, sandbox *Sandbox) (*Sandbox, error) {
	return n.read(ctx, sandbox.Info.GetId())
}

func (n *Node) read(ctx context.Context, local string) (*Sandbox, error) {
	asked := time.Now()
	info, err := n.Client.Sandbox(local).Get(ctx)
	if err != nil && !errors.Is(err, client.ErrSandboxNotFound) {
		return nil, err
	}
	if sandbox := n.remember(info, asked); sandbox != nil {
		return sandbox, nil
	}
	n.forget(local)
	return nil, NotFound(local + n.Tag)
}

// remember caches what the supervisor said of a sandbox when it was asked. It returns nil for
// one that has ended, or is not cordon-api's.
func (n *Node) remember(info *cordonv1.Sandbox, asked time.Time) *Sandbox {
	sandbox := n.decode(info)
	if sandbox == nil {
		return nil
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	known := n.known[info.GetId()]
	if known == nil {
		if n.known == nil {
			n.known = map[string]*entry{}
		}
		known = &entry{turn: make(chan struct{}, 1)}
		n.known[info.GetId()] = known
	}
	sandbox.entry = known
	if !asked.Before(known.seen) {
		known.latest, known.seen = sandbox, asked
	}
	return sandbox
}

func (n *Node) forget(local string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.known, local)
}

// List returns a key's sandboxes, as they are now.
func (n *Node) List(ctx context.Context, key *keys.Key) ([]*Sandbox, error) {
	all, err := n.list(ctx, key.ID)
	var listed []*Sandbox
	for _, sandbox := range all {
		if !sandbox.Record.Unlisted {
			listed = append(listed, sandbox)
		}
	}
	return listed, err
}

// Unlisted returns every key's sandboxes that no request can name.
func (n *Node) Unlisted(ctx context.Context) ([]*Sandbox, error) {
	all, err := n.list(ctx, "")
	return slices.DeleteFunc(all, func(sandbox *Sandbox) bool { return !sandbox.Record.Unlisted }), err
}

// list reads the sandboxes of one key, or with an empty owner of all, and brings the cache up to date.
func (n *Node) list(ctx context.Context, owner string) (sandboxes []*Sandbox, _ error) {
	filter := &cordonv1.ListRequest{}
	if owner != "" {
		filter.Labels = map[string]string{OwnerLabel: owner}
	}
	asked := time.Now()
	infos, err := n.Client.List(ctx, filter)
	if owner == "" {
		n.mu.Lock()
		n.unwell = err
		n.mu.Unlock()
	}
	if err != nil {
		return nil, err
	}
	for _, info := range infos {
		if sandbox := n.remember(info, asked); sandbox != nil {
			sandboxes = append(sandboxes, sandbox)
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for id, known := range n.known {
		if known.seen.Before(asked) && (owner == "" || known.latest.Owner == owner) {
			delete(n.known, id)
		}
	}
	n.listed = n.listed || owner == ""
	return sandboxes, nil
}

// All returns every key's sandboxes, as they were when last read.
func (n *Node) All(ctx context.Context) (sandboxes []*Sandbox, _ error) {
	if err := n.fill(ctx); err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, known := range n.known {
		if !known.latest.Record.Unlisted {
			sandboxes = append(sandboxes, known.latest)
		}
	}
	return sandboxes, nil
}

// fill makes sure that the cache has the sandboxes from before this process.
func (n *Node) fill(ctx context.Context) (err error) {
	n.mu.Lock()
	listed := n.listed
	n.mu.Unlock()
	if !listed {
		_, err = n.list(ctx, "")
	}
	return err
}

// Enter admits a request that has shown one of a sandbox's tokens: its key must still exist, and
// have room for it. The caller calls leave when the request ends.
func (n *Node) Enter(ctx context.Context, sandbox *Sandbox) (leave func(), _ error) {
	key := n.Keys.ByID(sandbox.Owner)
	if key == nil {
		return nil, web.Errorf(http.StatusUnauthorized, "the sandbox's API key has been removed")
	}
	note := web.NoteIn(ctx)
	note.Key, note.Sandbox = key.Name, sandbox.ID
	return n.Keys.Enter(key)
}

// Ready returns why the node should get no requests, if there is a reason.
func (n *Node) Ready() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.unwell
}
