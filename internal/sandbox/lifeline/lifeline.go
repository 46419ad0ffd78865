// Package lifeline distinguishes a client that has exited from one that is only suspended, or
// blocked on its own output. It runs in the supervisor, as root.
//
// A lifeline is a connection between a client and the supervisor that carries no data. The keeper
// holds the supervisor's end, so a restart does not cut it: it ends only when the client closes it
// or dies.
package lifeline

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/keeper"
)

// The subjects of a lifeline: what its client will come back for.
const (
	// ForSandbox is the sandbox itself, which ends with the client.
	ForSandbox = "sandbox"
	// ForRequest is followed by the request id of an attached command.
	ForRequest = "request "
	// ForCommand is followed by the id of a detached command.
	ForCommand = "command "
)

// Accepted is the answer to a lifeline that is kept.
const Accepted = "OK\n"

// saved is a lifeline's record. Its descriptor is the connection.
type saved struct {
	// UID is the client's uid. The lifeline counts against that uid's quota of descriptors.
	UID     uint32 `json:"uid"`
	Subject string `json:"subject"`
}

var records = keeper.Record[saved]{Name: "lifeline/", Version: 1}

// Set is one sandbox's open lifelines.
type Set struct {
	life   context.Context
	bucket *keeper.Bucket

	mu sync.Mutex
	// subjects has each lifeline's subject, keyed by a channel that is closed when the lifeline
	// ends.
	subjects map[chan struct{}]string
}

// NewSet returns an empty set for the sandbox that ends with life.
func NewSet(life context.Context, bucket *keeper.Bucket) *Set {
	return &Set{life: life, bucket: bucket, subjects: map[chan struct{}]string{}}
}

// Keep adds conn, a connection from uid, as a lifeline, and takes ownership of it. release is
// called when the lifeline ends, or at once if Keep fails.
func (s *Set) Keep(uid uint32, subject string, conn *os.File, release func()) error {
	key := rand.Text()
	if err := records.At(key).Save(s.bucket, saved{uid, subject}, conn); err != nil {
		release()
		return errors.Join(err, conn.Close())
	}
	s.watch(key, subject, conn, release)
	s.bucket.Sync()
	return nil
}

// Adopt takes over the lifelines that an earlier supervisor kept, and counts each
// with charge. It leaves out those that it cannot read.
func (s *Set) Adopt(charge func(uid uint32) (release func())) (err error) {
	for _, key := range records.Keys(s.bucket) {
		line, files, loadErr := records.At(key).Load(s.bucket)
		if loadErr != nil || len(files) != 1 {
			err = errors.Join(err, fmt.Errorf("a lifeline with %d descriptors", len(files)), loadErr)
			records.At(key).Delete(s.bucket)
			continue
		}
		answerAgain(files[0])
		s.watch(key, line.Subject, files[0], charge(line.UID))
	}
	return err
}

// answerAgain repeats Accepted, since the last supervisor may have died between keeping the
// lifeline and answering, and its client would wait for ever.
func answerAgain(conn *os.File) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			// If the socket is full or closed, its client is not waiting.
			_ = unix.Sendto(int(fd), []byte(Accepted), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, nil)
		})
	}
}

// watch keeps a lifeline in s.subjects until it ends. A ForSandbox lifeline also ends with the
// sandbox. A command's lifeline outlasts the sandbox, as the command's unread output does.
func (s *Set) watch(key, subject string, conn *os.File, release func()) {
	ended := make(chan struct{})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.subjects[ended] = subject
	go func() {
		if subject == ForSandbox {
			defer context.AfterFunc(s.life, func() { _ = conn.SetReadDeadline(time.Now()) })()
		}
		_, _ = conn.Read(make([]byte, 1)) // Data, EOF or an error all end the lifeline.
		records.At(key).Delete(s.bucket)
		_ = conn.Close()
		release()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.subjects, ended)
		close(ended)
	}()
}

// AfterClientLeaves waits until grace has passed or the sandbox has ended, then until all of
// subject's current lifelines have ended, and then calls gone. It waits in the background. gone may
// still run after stop.
func (s *Set) AfterClientLeaves(subject string, grace time.Duration, gone func()) (stop func() bool) {
	var ends []chan struct{}
	s.mu.Lock()
	for ended, other := range s.subjects {
		if other == subject {
			ends = append(ends, ended)
		}
	}
	s.mu.Unlock()

	stopped, cancel := context.WithCancel(context.Background())
	waiting, endWait := context.WithTimeout(s.life, grace)
	stopWaiting := context.AfterFunc(waiting, func() {
		for _, ended := range ends {
			select {
			case <-ended:
			case <-stopped.Done():
				return
			}
		}
		gone()
	})
	return func() bool {
		defer endWait()
		cancel()
		return stopWaiting()
	}
}
