// Package fleet makes several nodes one server. Each id ends with its node's tag, and the node that
// gets a request passes it to that one. Kubernetes says which nodes there are, and nothing is stored.
//
// Nodes call each other on a port of their own, with mutual TLS. What arrives there is served
// locally and never passed on, so a request makes at most one hop. It still needs its own key or
// token. The package needs no privilege.
package fleet

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/cordon/cordon/internal/remote/fleet/kube"
	"github.com/cordon/cordon/internal/remote/node"
)

const tagLength = 12

// Tag returns what the ids of a Kubernetes node end with.
func Tag(nodeName string) string {
	sum := sha256.Sum256([]byte(nodeName))
	return hex.EncodeToString(sum[:])[:tagLength]
}

// tagOf returns the tag in an id, or "" if it is not the id of any node.
func tagOf(id string) string {
	if len(id) != node.IDLength+tagLength || strings.Trim(id, "0123456789abcdef") != "" {
		return ""
	}
	return id[node.IDLength:]
}

// Local is the node's own server.
type Local struct {
	http.Handler
	// Draining reports whether the node is being emptied.
	Draining func() bool
	// Admit returns the id of a request's API key. It is asked before a request costs other nodes anything.
	Admit func(*http.Request) (key string, _ error)
	// SandboxOf returns the id that a request for a sandbox's commands, files or ports names.
	SandboxOf func(*http.Request) (id string, ok bool)
	// Made reports whether a create's Idempotency-Key has made a sandbox here.
	Made func(*http.Request) (bool, error)
	// IsSigned reports whether a URL is signed, and Signed whether it is for a sandbox that is here.
	IsSigned func(*http.Request) bool
	Signed   func(*http.Request) (bool, error)
}

// Fleet is one node's view of them all.
type Fleet struct {
	local       Local
	self        *member
	credentials *Credentials
	timeout     time.Duration
	log         *slog.Logger
	complain    rate.Sometimes
	buffers     bufferPool
	// life ends with Close, and with it the goroutines that check on other nodes.
	life     context.Context
	end      context.CancelFunc
	checkers sync.WaitGroup
	// searches holds a token for each search for a signed URL's node.
	searches chan struct{}

	mu sync.Mutex
	// members has this node too, by tag.
	members map[string]*member
	// creating counts the creates under way here, by their key and Idempotency-Key.
	creating map[string]int
}

// New returns a fleet of the named node alone. A node that says nothing for timeout counts as lost.
func New(name string, local Local, credentials *Credentials, timeout time.Duration, log *slog.Logger) *Fleet {
	f := &Fleet{local: local, credentials: credentials, timeout: timeout, log: log, searches: make(chan struct{}, maxSearches), creating: map[string]int{}}
	f.complain.Interval = time.Second
	f.life, f.end = context.WithCancel(context.Background())
	f.self = &member{fleet: f, name: name, tag: Tag(name), ready: true}
	f.members = map[string]*member{f.self.tag: f.self}
	return f
}

// Close ends the fleet's goroutines and its idle connections.
func (f *Fleet) Close() {
	for _, m := range f.others() {
		m.setEndpoints(nil)
	}
	f.end()
	f.checkers.Wait()
}

// SetEndpoints says which nodes there are now.
func (f *Fleet) SetEndpoints(endpoints []kube.Endpoint) {
	byNode := map[string][]kube.Endpoint{}
	for _, endpoint := range endpoints {
		byNode[endpoint.Node] = append(byNode[endpoint.Node], endpoint)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for name := range byNode {
		if tag := Tag(name); f.members[tag] == nil {
			f.members[tag] = &member{fleet: f, name: name, tag: tag}
			f.log.Info("a node has joined", "node", name, "tag", tag)
		} else if other := f.members[tag].name; other != name {
			f.log.Error("two nodes have the same tag; rename one", "node", name, "other", other)
		}
	}
	for tag, m := range f.members {
		if m == f.self {
			continue
		}
		m.setEndpoints(byNode[m.name])
		if byNode[m.name] == nil {
			delete(f.members, tag)
			f.log.Info("a node has left", "node", m.name, "tag", tag)
		}
	}
}

func (f *Fleet) member(tag string) *member {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.members[tag]
}

// all returns the nodes by name, this one included.
func (f *Fleet) all() []*member {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.SortedFunc(maps.Values(f.members), func(a, b *member) int { return cmp.Compare(a.name, b.name) })
}

// others returns the nodes but this one.
func (f *Fleet) others() []*member {
	return slices.DeleteFunc(f.all(), func(m *member) bool { return m == f.self })
}

// ranked returns the nodes in an order that depends on seed alone, so every node finds the same.
func (f *Fleet) ranked(seed string) []*member {
	members, rank := f.all(), map[*member]string{}
	for _, m := range members {
		rank[m] = Tag(seed + m.tag)
	}
	slices.SortFunc(members, func(a, b *member) int { return cmp.Compare(rank[a], rank[b]) })
	return members
}
