package sandbox

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/state"
)

// The entries on a sandbox's bucket, in the order in which they appear. Later
// releases read them, so testdata/shelf-1.json pins their names and fields.
const (
	launchEntry    = "launch"    // keptLaunch
	socketEntry    = "socket"    // the directory of the broker's socket
	partsEntry     = "parts"     // keptParts; the launch has succeeded
	noticesEntry   = "notices"   // once one has been added to the launch's
	pausedEntry    = "paused"    // while it is
	idleEntry      = "idle"      // since when; the zero time while it is busy
	endingEntry    = "ending"    // keptEnding
	countersEntry  = "counters"  // the final ones; the network is of no more use
	endedEntry     = "ended"     // when; nothing is left but the bucket
	forgottenEntry = "forgotten" // only its events are to be shown
	cursorEntry    = "cursor/"   // and the name of a Watch

	// The parts of the bucket that others fill.
	eventsBucket  = "events"
	initBucket    = "init"
	networkBucket = "network"
)

// bucketVersion covers a bucket's entries, except where one has a version of its own.
const bucketVersion = 1

// keptLaunch is what was asked for.
type keptLaunch struct {
	Version     int             `json:"version"`
	Owner       caller.Identity `json:"owner"`
	Spec        spec.Spec       `json:"spec"`
	Request     policy.Request  `json:"request"`
	Created     time.Time       `json:"created"`
	RequestID   string          `json:"request_id,omitempty"`
	Fingerprint []byte          `json:"fingerprint,omitempty"`
}

// keptParts is what the launch has made of it.
type keptParts struct {
	Root             rootfs.Plan  `json:"root"`
	Mounts           []keptMount  `json:"mounts"`
	Cookie           uint64       `json:"cookie"`
	StandIns         netip.Prefix `json:"stand_ins"`
	Notices          []string     `json:"notices,omitempty"`
	InheritedFilters uint64       `json:"inherited_filters,omitempty"`
	PlanTime         int64        `json:"plan_time,omitempty"`
	// Image is the digest of the one that it holds.
	Image string `json:"image,omitempty"`
	// FirstID and Witnessed are there if commands are root.
	FirstID   int                  `json:"first_id,omitempty"`
	Witnessed procfs.UserNamespace `json:"witnessed,omitzero"`
}

// keptMount is a procfs.Mount, whose target need not be text.
type keptMount struct {
	Target     []byte `json:"target"`
	Filesystem string `json:"filesystem"`
	Writable   bool   `json:"writable,omitempty"`
}

type keptEnding struct {
	Reason  events.Reason `json:"reason"`
	Message string        `json:"message"`
}

// keep puts an entry that has no file, which cannot fail.
func (s *Sandbox) keep(name string, value any) {
	if err := s.bucket.Put(name, value); err != nil {
		s.manager.log.Error("cannot keep part of a sandbox's state", "sandbox", s.id, "error", err)
	}
}

// kept reads an entry that need not be there, and reports whether it is.
func (s *Sandbox) kept(name string, value any) bool {
	_, err := s.bucket.Get(name, value)
	return err == nil
}

func (s *Sandbox) keepLaunch() {
	kept := keptLaunch{Version: bucketVersion, Owner: s.owner, Spec: s.spec, Request: s.spec.Network.Request, Created: s.created}
	if s.options.RequestID != "" {
		kept.RequestID, kept.Fingerprint = s.options.RequestID, s.options.Fingerprint[:]
	}
	s.keep(launchEntry, kept)
}

func (s *Sandbox) record() state.Record {
	w := s.spec.Workspace
	return state.Record{
		ID: s.id, Name: s.spec.Name, Labels: s.spec.Labels, OwnerUID: s.owner.UID, Created: s.created.UTC(),
		Workspace: w.Source, PrivateGit: w.Git == spec.GitPrivate, CopyOnWrite: w.CopyOnWrite,
	}
}

// keepRequest is a launch's first step, so that nothing is made unaccounted for.
func (b *builder) keepRequest() error {
	b.keepLaunch()
	// With its own spec counted, so that launches cannot all pass at once.
	return b.checkStored()
}

// writeRecord is for when the keeper is lost too. It matters once a command can run.
func (b *builder) writeRecord() error { return b.manager.store.Write(b.record()) }

func (s *Sandbox) removeRecord(context.Context) error { return s.manager.store.Remove(s.id) }

// isDiskFull tells a file that could not be written from the other uses of ENOSPC.
func isDiskFull(err error) bool {
	_, aboutFile := errors.AsType[*os.PathError](err)
	_, aboutRename := errors.AsType[*os.LinkError](err)
	return (aboutFile || aboutRename) && (errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT))
}

// commit is a launch's last step. From its last entry on, the sandbox outlives the supervisor.
func (b *builder) commit() error {
	if b.broker != nil {
		if err := b.bucket.Put(socketEntry, nil, b.broker.Dir()); err != nil {
			return err
		}
	}
	if err := errors.Join(b.keepGuard(), b.keepChildren()); err != nil {
		return err
	}
	kept := keptParts{Root: b.root, Cookie: b.cookie, StandIns: b.standIns, Notices: b.Info().Notices, Image: b.image.digest}
	kept.InheritedFilters, kept.PlanTime = b.inheritedFilters, b.planTime
	for _, m := range b.mounts {
		kept.Mounts = append(kept.Mounts, keptMount{[]byte(m.Target), m.Filesystem, m.Writable})
	}
	if root := b.image.root; root != nil {
		kept.FirstID, kept.Witnessed = root.first, root.witnessed
	}
	defer b.bucket.Sync()
	return b.bucket.Put(partsEntry, kept)
}

func (s *Sandbox) keepFinalCounters(final egress.Counters) {
	s.mu.Lock()
	s.final = final
	s.mu.Unlock()
	s.keep(countersEntry, final)
}
