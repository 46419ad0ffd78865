package server

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/watch"
)

// auditRetry is how often a line that could not be written is tried again.
const auditRetry = 250 * time.Millisecond

// OpenAudit opens an audit file for appending, creating it for root alone.
func OpenAudit(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0o600)
}

// Audit appends every event, as a line of JSON, to the file that the config
// names, until Stop. It is a watcher like any other: while the disk is slow or
// full it falls behind, and holds nothing up. A reload reopens the file, for log rotation.
func (s *Server) Audit(ctx context.Context) error {
	var file auditFile
	defer file.close()
	return watch.Run(ctx, s.manager, watch.Request{Viewer: caller.Identity{Admin: true}, Follow: s.draining, Name: "audit"}, func(e watch.Event) error {
		cause := file.write(s.manager.Config(), e)
		if cause == nil {
			return nil
		}
		s.log.Error("cannot write the audit log; will try again", "sandbox", e.SandboxID, "sequence", e.Sequence, "error", cause)
		for since, last := time.Now(), false; !last; {
			select {
			case <-time.After(auditRetry):
			case <-s.draining:
				last = true
			}
			if file.write(s.manager.Config(), outage(since, cause), e) == nil {
				s.log.Info("the audit log is being written again")
				return nil
			}
		}
		s.log.Error("stopping with events that are not in the audit log", "error", cause)
		return cause
	})
}

// outage returns the event that marks a period in which the file could not be written.
// It names no sandbox, since it also stands for sandboxes whose events are lost.
func outage(since time.Time, cause error) watch.Event {
	return watch.Event{Event: events.Event{Type: events.Gap, Time: time.Now(), Message: events.Escape(fmt.Sprintf(
		"the audit file could not be written from %s until now (%v); the events that are still kept follow",
		since.UTC().Format(time.RFC3339), cause))}}
}

// auditFile appends whole lines. The zero value is closed.
type auditFile struct {
	file      *os.File
	openedFor *config.Config
	// midLine says that the file ends in part of a line, as after a power failure.
	midLine bool
}

// write appends all of the events, or none.
func (a *auditFile) write(cfg *config.Config, batch ...watch.Event) (err error) {
	if cfg.AuditLog == "" {
		return nil
	}
	if cfg != a.openedFor {
		a.close()
		if a.file, err = OpenAudit(cfg.AuditLog); err != nil {
			return err
		}
		a.openedFor, a.midLine = cfg, endsMidLine(a.file)
	}
	var lines []byte
	if a.midLine {
		lines = append(lines, '\n')
	}
	for _, e := range batch {
		line, err := protojson.Marshal(eventToProto(e))
		if err != nil {
			return err
		}
		lines = append(append(lines, line...), '\n')
	}
	written, err := a.file.Write(lines)
	if a.midLine = false; err != nil {
		err = errors.Join(err, a.truncateLast(written))
		// Room may be made by removing the file, so the next try opens it again.
		a.close()
	}
	return err
}

// truncateLast removes the n bytes of a write that was cut short.
func (a *auditFile) truncateLast(n int) error {
	info, err := a.file.Stat()
	if err != nil || n == 0 {
		return err
	}
	return a.file.Truncate(info.Size() - int64(n))
}

func (a *auditFile) close() {
	_ = a.file.Close() // Nothing is buffered, and it may be closed already.
	*a = auditFile{}
}

// endsMidLine reports whether file is a regular file whose last line has no end.
func endsMidLine(file *os.File) bool {
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
		return false
	}
	readable, err := os.Open(fmt.Sprintf("/proc/self/fd/%d", file.Fd()))
	if err != nil {
		return false
	}
	defer readable.Close()
	var last [1]byte
	_, err = readable.ReadAt(last[:], info.Size()-1)
	return err == nil && last[0] != '\n'
}
