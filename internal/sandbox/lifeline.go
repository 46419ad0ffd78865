package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"sync"
	"time"
)

// A lifeline is a connection on which a client and the supervisor say nothing. The
// keeper holds the supervisor's end, so a restart does not cut it: it ends only
// when the client closes it or dies. By that the next supervisor tells a client
// that is suspended, or blocked on its own output, from one that has gone.

// The subjects of a lifeline: what its client will come back for.
const (
	// ForSandbox is the sandbox itself, which ends with the client.
	ForSandbox = "sandbox"
	// ForRequest is followed by the request id of an attached command.
	ForRequest = "request "
	// ForCommand is followed by the id of a detached command.
	ForCommand = "command "
)

const lifelinePrefix = "lifeline/"

// keptLifeline is a lifeline's entry on the bucket, and a stored format. Its
// descriptor is the connection.
type keptLifeline struct {
	// UID is the client's, whose quota of descriptors it counts against.
	UID     uint32 `json:"uid"`
	Subject string `json:"subject"`
}

// lifelineSet is a sandbox's open lifelines. The zero value is ready.
type lifelineSet struct {
	mu sync.Mutex
	// subjects is keyed by a channel that the lifeline's end closes.
	subjects map[chan struct{}]string
}

func (l *lifelineSet) add(subject string) (remove func()) {
	ended := make(chan struct{})
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.subjects == nil {
		l.subjects = map[chan struct{}]string{}
	}
	l.subjects[ended] = subject
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.subjects, ended)
		close(ended)
	}
}

// ends returns a channel for each of subject's lifelines, which its end closes.
func (l *lifelineSet) ends(subject string) (ends []chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for ended, other := range l.subjects {
		if other == subject {
			ends = append(ends, ended)
		}
	}
	return ends
}

// KeepLifeline takes over conn, which is uid's, and keeps it until it is closed.
func (s *Sandbox) KeepLifeline(uid uint32, subject string, conn *os.File) error {
	release, err := s.manager.TakeDescriptors(uid, 1)
	if err != nil {
		return errors.Join(err, conn.Close())
	}
	name := lifelinePrefix + rand.Text()
	if err := s.bucket.Put(name, keptLifeline{uid, subject}, conn); err != nil {
		release()
		return errors.Join(err, conn.Close())
	}
	s.watchLifeline(name, subject, conn, release)
	return nil
}

// adoptLifelines takes over those that an earlier supervisor kept.
func (s *Sandbox) adoptLifelines() {
	for _, name := range s.bucket.Names(lifelinePrefix) {
		var kept keptLifeline
		files, err := s.bucket.Get(name, &kept)
		if err != nil || len(files) != 1 {
			s.manager.log.Error("cannot adopt a client's lifeline", "sandbox", s.id, "descriptors", len(files), "error", err)
			s.bucket.Delete(name)
			continue
		}
		// What is open already is counted, and never refused.
		s.manager.descriptors.Add(kept.UID, 1)
		s.watchLifeline(name, kept.Subject, files[0], func() { s.manager.descriptors.Add(kept.UID, -1) })
	}
}

// watchLifeline lists a lifeline until its end. A command's outlasts the sandbox,
// as the command's unread output does.
func (s *Sandbox) watchLifeline(name, subject string, conn *os.File, releaseQuota func()) {
	remove := s.lifelines.add(subject)
	go func() {
		if subject == ForSandbox {
			defer context.AfterFunc(s.life, func() { _ = conn.SetReadDeadline(time.Now()) })()
		}
		_, _ = conn.Read(make([]byte, 1)) // Whatever comes ends it.
		s.bucket.Delete(name)
		_ = conn.Close()
		releaseQuota()
		remove()
	}()
}

// afterClientLeaves calls gone once grace has passed or the sandbox has ended, and
// the lifelines that subject has now have ended too. gone may still run after stop.
func (s *Sandbox) afterClientLeaves(subject string, grace time.Duration, gone func()) (stop func() bool) {
	ends := s.lifelines.ends(subject)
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
