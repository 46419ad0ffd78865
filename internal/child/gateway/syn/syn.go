// Package syn delays the answer to a workload's connect until the gateway knows the server's.
//
// A listener would answer a SYN at once. So the firewall logs each SYN and drops it, and
// the gateway dials. It then sends the SYN again through a raw socket, which lets it reach the
// listener, or sends the refusal. Nothing here needs to be saved: if the gateway dies, the
// client's kernel repeats the SYN to the next one.
//
// The package parses the workload's packets, and runs in the gateway, without privilege.
package syn

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway/sock"
)

// acceptTimeout ends the wait for a client that has given up meanwhile. It covers one repeated SYN.
const acceptTimeout = 2 * time.Second

// A Table has the attempts in progress. The zero Table is empty, and is safe for concurrent use.
type Table struct {
	mu       sync.Mutex
	attempts map[Ends]*Attempt
}

// An Attempt is a connect that awaits its answer. Its owner must call Pass, Fail or Accept.
type Attempt struct {
	Ends
	// Refused is set if the firewall has refused the attempt, and has left only the answer to the gateway.
	Refused bool

	table  *Table
	log    *Log
	client chan *sock.Socket

	// These are guarded by table.mu.
	syn       segment // the latest
	accepting bool
	claimed   bool
}

// Serve passes each new attempt in l to handle, until l is closed. A repeated SYN is not a new attempt.
func (t *Table) Serve(l *Log, handle func(*Attempt)) {
	l.each(func(s segment, refused bool) {
		switch a, isNew, lost := t.note(l, s, refused); {
		case isNew:
			handle(a)
		case lost:
			l.send(s.packet(), s.To.Addr())
		}
	})
}

// note returns the attempt that a SYN belongs to. lost says that the SYN which was let through has not arrived.
func (t *Table) note(l *Log, s segment, refused bool) (a *Attempt, isNew, lost bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	a = t.attempts[s.Ends]
	if isNew = a == nil || a.claimed && a.syn.sequence() != s.sequence(); isNew {
		if t.attempts == nil {
			t.attempts = map[Ends]*Attempt{}
		}
		a = &Attempt{Ends: s.Ends, Refused: refused, table: t, log: l, client: make(chan *sock.Socket, 1)}
		t.attempts[s.Ends] = a
	}
	a.syn = s
	return a, isNew, a.accepting && !a.claimed
}

// Claim gives a connection that a listener has accepted to the attempt that awaits it, and
// reports whether there is one.
func (t *Table) Claim(client *sock.Socket, ends Ends) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	a := t.attempts[ends]
	if a == nil || !a.accepting || a.claimed {
		return false
	}
	// It stays for a while, or a repeated SYN that is still in the log would be dialled too.
	a.claimed = true
	time.AfterFunc(acceptTimeout, func() { a.end() })
	a.client <- client
	return true
}

// end takes the attempt out of the table, and returns its SYN.
func (a *Attempt) end() segment {
	a.table.mu.Lock()
	defer a.table.mu.Unlock()
	if a.table.attempts[a.Ends] == a {
		delete(a.table.attempts, a.Ends)
	}
	return a.syn
}

// Pass lets the SYN go on to whatever listens, and does not claim the connection.
func (a *Attempt) Pass() { a.log.send(a.end().packet(), a.To.Addr()) }

// Fail makes the client's connect fail as the gateway's did, with err. It is refused unless
// err is a missing route or a timeout. After a timeout the client goes on until its own.
func (a *Attempt) Fail(err error) {
	switch s := a.end(); {
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, unix.ETIMEDOUT):
	case errors.Is(err, unix.ENETUNREACH), errors.Is(err, unix.EHOSTUNREACH):
		a.log.send(s.unreachable(errors.Is(err, unix.ENETUNREACH)), a.From.Addr())
	default:
		a.log.send(s.reset(), a.From.Addr())
	}
}

// Accept lets the SYN go on, and returns the connection. It returns nil if the client has
// given up or ctx has ended.
func (a *Attempt) Accept(ctx context.Context) *sock.Socket {
	a.table.mu.Lock()
	a.accepting = true
	s := a.syn
	a.table.mu.Unlock()
	if ctx.Err() == nil {
		a.log.send(s.packet(), a.To.Addr())
	}
	select {
	case client := <-a.client:
		return client
	case <-ctx.Done():
	case <-time.After(acceptTimeout):
	}
	a.end()
	select {
	case client := <-a.client: // it was claimed just before the end
		return client
	default:
		return nil
	}
}
