// Package store writes a network's state to the keeper, for the next supervisor to
// adopt. Each component declares its own records. It runs in the supervisor, as root.
//
// A list that a workload can grow has an entry for each item, so that adding one does
// not rewrite the rest.
package store

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync/atomic"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/keeper"
)

// A Store writes to a network's bucket in the keeper. It discards writes until Use is
// called, and is safe for concurrent use. Writes never wait for the keeper.
type Store struct {
	bucket atomic.Pointer[keeper.Bucket]
	log    *slog.Logger
}

// New returns a store that logs its failures.
func New(log *slog.Logger) *Store { return &Store{log: log} }

// Use sends later writes to b, or nowhere if b is nil.
func (s *Store) Use(b *keeper.Bucket) { s.bucket.Store(b) }

// Bucket returns the bucket in use, which may be nil.
func (s *Store) Bucket() *keeper.Bucket { return s.bucket.Load() }

// Sync waits until the keeper has every write so far.
func (s *Store) Sync() { s.Bucket().Sync() }

// Check logs err, if it is not nil. Use it for writes that carry no file descriptors,
// which only a bug can make fail.
func (s *Store) Check(err error) {
	if err != nil {
		s.log.Error("the next supervisor will lack a part of the network's state", "error", err)
	}
}

// Optional returns nil in place of the error for an entry that does not exist.
func Optional(err error) error {
	if errors.Is(err, keeper.ErrNotFound) {
		return nil
	}
	return err
}

// Each loads the items of a table and calls use with each, in the order of their keys.
func Each[T any](s *Store, table keeper.Record[T], use func(T)) error {
	for _, key := range table.Keys(s.Bucket()) {
		item, _, err := table.At(key).Load(s.Bucket())
		if err != nil {
			return err
		}
		use(item)
	}
	return nil
}

// A List is the name prefix of a table of plain strings. Its entries have no version of
// their own: to change their format, raise the version of networkRecord in package
// listeners.
type List string

// Put saves item under key, and logs a failure.
func (l List) Put(s *Store, key, item string) { s.Check(s.Bucket().Put(string(l)+key, item)) }

// Load returns the items in the order of their keys.
func (l List) Load(s *Store) ([]string, error) {
	names := s.Bucket().Names(string(l))
	items := make([]string, len(names))
	for i, name := range names {
		if _, err := s.Bucket().Get(name, &items[i]); err != nil {
			return nil, err
		}
	}
	return items, nil
}

// Index returns i as a five-digit key. Keys sort in numeric order only for i from 0 to 99999.
func Index(i int) string { return fmt.Sprintf("%05d", i) }

// A Target is the stored form of a policy.Target.
type Target struct {
	Name     string     `json:"name,omitempty"`
	Addr     netip.Addr `json:"addr,omitzero"`
	Protocol uint8      `json:"protocol,omitempty"`
	Port     uint16     `json:"port,omitempty"`
}

// TargetOf returns the stored form of t.
func TargetOf(t policy.Target) Target { return Target{t.Name, t.Addr, uint8(t.Protocol), t.Port} }

// Target undoes TargetOf.
func (t Target) Target() policy.Target {
	return policy.Target{Name: t.Name, Addr: t.Addr, Protocol: policy.Protocol(t.Protocol), Port: t.Port}
}

// Key returns the key of a target in a table.
func Key(t policy.Target) string { return fmt.Sprintf("%s %d %d", t.Host(), t.Protocol, t.Port) }
