package world

import (
	"net/http"
	"slices"
	"sync"

	"golang.org/x/net/dns/dnsmessage"
)

// Query is a question that reached the resolver.
type Query struct {
	Name    string // in lower case, with no final dot
	Type    dnsmessage.Type
	Network string // "udp" or "tcp"
}

// Request is an HTTP request that reached a server on port 80 or 443.
type Request struct {
	Method     string
	Host       string // as sent, with the port if it had one
	Path       string // with the query
	Proto      string // such as "HTTP/1.1" or "HTTP/2.0"
	ServerName string // from the TLS hello, if any
	Address    string // the server's, with no port
	Header     http.Header
}

// Queries returns what the resolver was asked, oldest first. A query is logged
// before it is answered.
func (w *World) Queries() []Query { return w.queries.all() }

// Requests returns what the web servers were asked, oldest first. A request is
// logged before it is answered.
func (w *World) Requests() []Request { return w.requests.all() }

// Connections counts the connections accepted in the internet: those to the
// given "address:port" endpoints, or all if none is given. A client's connect
// can return before the server has accepted.
func (w *World) Connections(endpoints ...string) int {
	n := 0
	for _, endpoint := range w.connections.all() {
		if len(endpoints) == 0 || slices.Contains(endpoints, endpoint) {
			n++
		}
	}
	return n
}

// ResetLogs forgets all queries, requests and connections. Tests that run in parallel
// in one world should instead use host names of their own, and filter by them.
func (w *World) ResetLogs() {
	w.queries.reset()
	w.requests.reset()
	w.connections.reset()
}

// syncList is a list that several goroutines may append to and read.
type syncList[T any] struct {
	mu      sync.Mutex
	entries []T
}

func (l *syncList[T]) add(entry T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, entry)
}

func (l *syncList[T]) all() []T {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.entries)
}

func (l *syncList[T]) reset() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = nil
}
