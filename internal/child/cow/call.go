package cow

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/sandbox/disk"
)

// maxReply holds a patch of maxPatch bytes, each of which JSON may spell in six.
const maxReply = 6*maxPatch + 64<<10

type operation int

const (
	opSurvey operation = iota
	opCount
	opDiff
	opApply
)

// request comes with the upper layer, the base, the sums of the last diff and, unless it has gone, the workspace.
type request struct {
	Op     operation
	User   harden.Identity
	Filter []byte
	ID     string
	Since  time.Time
	Query  Query
	// Precise, Final and Other are as in base.
	Precise, Final bool
	Other          *Directory
	// Held and Hold are as in Record.
	Held bool
	Hold []string
}

// reply with neither Done nor Failure is followed by another.
type reply struct {
	Change  *Change  `json:",omitempty"`
	Done    *Summary `json:",omitempty"`
	Failure *failure `json:",omitempty"`
}

type failure struct {
	Reason  errdefs.Reason
	Message string
}

// Access is how a helper reaches the host's side of a set.
type Access struct {
	// Workspace is the host's directory, with its owners as the workload saw them.
	// It is nil if there is none, which only a diff accepts.
	Workspace *os.File
	// Other identifies Workspace if it is not the directory that the sandbox was given.
	Other *Directory
	User  harden.Identity
	// Filter is the helper's seccomp program.
	Filter []byte
	// Ended says that the sandbox can write no more.
	Ended bool
	// CgroupDir and CgroupTasks are as in reexec.Options.
	CgroupDir   *os.File
	CgroupTasks []*os.File
}

// Survey notes which names the workspace's directories hold, so that a file which
// the host deletes later can be told from one that the sandbox adds. It calls
// begun after the first few thousand, if there are so many. It may be cancelled.
func (s *Set) Survey(ctx context.Context, access Access, begun func()) error {
	_, err := s.call(ctx, access, opSurvey, Query{}, func(*Change) error { begun(); return nil })
	return err
}

// Count returns the number of changes.
func (s *Set) Count(ctx context.Context, access Access) (int, error) {
	summary, err := s.call(ctx, access, opCount, Query{}, nil)
	return summary.Remaining, err
}

// Diff yields the selected changes, each directory before what is in it.
func (s *Set) Diff(ctx context.Context, access Access, query Query, yield func(*Change) error) (Summary, error) {
	return s.call(ctx, access, opDiff, query, yield)
}

// Apply writes the selected changes to the host, or none if any is in conflict.
func (s *Set) Apply(ctx context.Context, access Access, query Query) (Summary, error) {
	return s.call(ctx, access, opApply, query, nil)
}

func (s *Set) call(ctx context.Context, access Access, op operation, query Query, yield func(*Change) error) (Summary, error) {
	layer := upperDir
	if s.Held {
		layer = held.Dir
	}
	upper, upperErr := disk.Open(s.dir, layer, unix.O_PATH|unix.O_NOFOLLOW)
	base, baseErr := os.OpenFile(s.path(baseFile), os.O_RDWR|os.O_APPEND, 0)
	// Once the sandbox has ended there is nothing to store, and the disk may be full.
	sums := s.path(shownFile)
	if access.Ended || op != opDiff && op != opApply {
		sums = os.DevNull
	}
	shown, shownErr := os.OpenFile(sums, os.O_RDWR|os.O_CREATE, 0o600)
	files := []*os.File{upper, base, shown}
	defer ipc.CloseAll(files)
	if err := errors.Join(upperErr, baseErr, shownErr); err != nil {
		return Summary{}, err
	}
	req := request{Op: op, User: access.User, Filter: access.Filter, ID: s.ID, Since: s.Created, Query: query, Final: access.Ended, Other: access.Other}
	// On some clocks one ctime in a few hundred is a whole second by chance.
	req.Precise = s.Directory.Birth%int64(time.Second) != 0
	req.Held, req.Hold = s.Held, s.Hold
	if access.Workspace != nil {
		files = append(files, access.Workspace)
	}
	return converse(ctx, helperRole, reexec.Options{CgroupDir: access.CgroupDir, CgroupTasks: access.CgroupTasks}, req, files, yield)
}

// converse runs a helper to its end, or to that of ctx.
func converse(ctx context.Context, role string, opts reexec.Options, req any, files []*os.File, yield func(*Change) error) (Summary, error) {
	opts.Limits = ipc.Limits{Bytes: maxReply}
	helper, err := reexec.Start(role, opts)
	if err != nil {
		return Summary{}, err
	}
	defer helper.Stop() //nolint:errcheck // Its answer is all that matters.
	defer context.AfterFunc(ctx, helper.Kill)()

	err = helper.Conn.Send(req, files...)
	for err == nil {
		var r reply
		_, err = helper.Conn.Recv(&r)
		switch {
		case err != nil:
		case r.Failure != nil:
			return Summary{}, r.Failure.err()
		case r.Done != nil:
			return *r.Done, nil
		case r.Change == nil || yield == nil:
			err = ipc.ErrProtocol
		default:
			if err := yield(r.Change); err != nil {
				return Summary{}, err
			}
		}
	}
	switch {
	case ctx.Err() != nil:
		return Summary{}, ctx.Err()
	case errors.Is(err, io.EOF):
		return Summary{}, errdefs.New(errdefs.FileFailed, "", "%s was killed before it had finished; try again", role)
	}
	return Summary{}, fmt.Errorf("%s: %w", role, err)
}

// err lets a helper choose only among the classes that are its to report.
func (f *failure) err() error {
	reason := errdefs.FileFailed
	if f.Reason == errdefs.Conflict || f.Reason == errdefs.PathNotFound {
		reason = f.Reason
	}
	return errdefs.New(reason, "", "%.4000s", f.Message)
}
