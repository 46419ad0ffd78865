package changes

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/git"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

const maxQueryPaths = 4096

// Request asks for a diff or an apply.
type Request struct {
	// Ref names a sandbox or a set.
	Ref string
	changesmsg.Query
	// To, unless empty, is the directory to use in place of the workspace.
	To string
}

// Result is the outcome of a diff or an apply.
type Result struct {
	changesmsg.Summary
	// Set is nil if the sandbox has no changes left.
	Set *Info
	// Directory is what the set was compared with, or empty if the workspace has gone.
	Directory string
	// Elsewhere is set if Directory is not the directory that the sandbox was given.
	Elsewhere bool
	// Kept is set if an ended sandbox's set stays although Directory lacks nothing.
	Kept bool
	// Git says what an apply has done about the sandbox's work in git, if that waited for it. After a diff, it says what an apply would do.
	Git *git.Report
}

// Diff yields what a sandbox has changed. It does not freeze a running sandbox, which
// a slow reader would then hold up: the digest stands for what was yielded, whatever
// has happened since.
func (st *Store) Diff(ctx context.Context, owner caller.Identity, req Request, yield func(*changesmsg.Change) error) (Result, error) {
	return st.review(ctx, owner, req, job{op: changesmsg.Diff, yield: yield})
}

// Apply writes what a sandbox has changed to the host. It freezes a running sandbox meanwhile.
func (st *Store) Apply(ctx context.Context, owner caller.Identity, req Request) (Result, error) {
	return st.review(ctx, owner, req, job{op: changesmsg.Apply})
}

// review runs a diff or an apply, and afterwards removes a set that is of no more use.
func (st *Store) review(ctx context.Context, owner caller.Identity, req Request, j job) (result Result, err error) {
	if err := req.normalize(); err != nil {
		return result, err
	}
	writes := j.op == changesmsg.Apply
	err = st.withSet(ctx, owner, req.Ref, func(s *set) error {
		if s.OwnerUID != owner.UID {
			return errdefs.New(errdefs.PermissionDenied, "", "the changes of sandbox %s are for uid %d alone to read and apply", s.ID, s.OwnerUID)
		}
		// Asked first: a sandbox that ends meanwhile may have written after the helper looked.
		j.query, j.ended = req.Query, !s.isLive()
		t, err := st.chooseTarget(owner, s, req.To, writes)
		if err != nil {
			return err
		}
		defer t.close()
		result = Result{Set: &Info{s.Record, !j.ended}, Directory: t.path, Elsewhere: !t.isWorkspaceOf(s)}
		workspaceLacks := result.Elsewhere && st.workspaceLacksChanges(ctx, owner, s, j.ended)
		if result.Summary, err = st.run(ctx, owner, s, t, j); err == nil && writes && st.hasCommits(s) {
			result.Git, err = st.applyCommits(ctx, owner, s, result)
		} else if err == nil && !result.Elsewhere && st.hasCommits(s) {
			result.Git = new(st.host.Commits.Forecast(ctx, owner, s.ID))
		}
		if err != nil || result.Remaining > 0 || !j.ended {
			return err
		}
		if result.Kept = st.hasCommits(s) || result.Elsewhere && (!writes || workspaceLacks || result.Unapplied); result.Kept {
			return nil
		}
		return st.remove(s)
	})
	return result, err
}

// hasCommits reports whether work in git waits for a set to be applied. The set stays as long as that is so.
func (st *Store) hasCommits(s *set) bool { return !s.Held && st.host.Commits.Waits(s.OwnerUID, s.ID) }

// applyCommits brings a set's commits to the host, if its files are all in their workspace. Beside
// only some of its files, a commit would make git show the others as undone.
func (st *Store) applyCommits(ctx context.Context, owner caller.Identity, s *set, applied Result) (*git.Report, error) {
	if applied.Elsewhere || applied.Remaining > applied.Skipped {
		return &git.Report{SandboxID: s.ID, Notices: []advice.Message{commitsWaitNotice(s.Record)}}, nil
	}
	report, err := st.host.Commits.Accept(ctx, owner, s.ID)
	return &report, err
}

// apply runs an Apply job while nothing else writes to the set or to the owner's directories.
func (st *Store) apply(ctx context.Context, s *set, j job, a access) (summary changesmsg.Summary, err error) {
	// One at a time, so that each checks the files that the one before has
	// written. By owner, since one workspace may lie within another.
	slot, err := st.applies.Wait(ctx, quota.Request{UID: s.OwnerUID, Limit: 1})
	if err != nil {
		return summary, err
	}
	defer slot.Release()
	writer := s.writer.Load()
	if writer == nil {
		return st.call(ctx, s, j, a)
	}
	err = (*writer).WhileFrozen(ctx, func(ctx context.Context) (err error) {
		summary, err = st.call(ctx, s, j, a)
		return err
	})
	return summary, err
}

// workspaceLacksChanges reports whether a set's own workspace is still in place, and
// may lack some of its changes. Counting also records the content of the files that
// they replace, against which another directory is checked for conflicts.
func (st *Store) workspaceLacksChanges(ctx context.Context, owner caller.Identity, s *set, ended bool) bool {
	// A workspace that cannot be reached is no reason to refuse another directory.
	t, err := st.chooseTarget(owner, s, "", true)
	if err != nil {
		return false
	}
	defer t.close()
	summary, err := st.run(ctx, owner, s, t, job{op: changesmsg.Count, ended: ended})
	return err != nil || summary.Remaining > 0
}

// Discard drops what the ended sandbox ref has changed.
func (st *Store) Discard(ctx context.Context, viewer caller.Identity, ref string) error {
	return st.withSet(ctx, viewer, ref, func(s *set) error {
		if s.isLive() {
			return errdefs.New(errdefs.SandboxNotRunning, "", "sandbox %s is still using its changes; tear it down first", sandboxOf(s.ID))
		}
		if st.hasCommits(s) {
			if err := st.host.Commits.DiscardWaiting(ctx, viewer, s.OwnerUID, s.ID); err != nil {
				return err
			}
		}
		if s.Held && viewer.UID == s.OwnerUID {
			// Counting removes the stubs that a crash has left. A workspace that has gone has none.
			_, _ = st.runInWorkspace(ctx, viewer, s, job{op: changesmsg.Count, ended: true})
		}
		return st.remove(s)
	})
}

// normalize cleans the request's paths, and reports every problem with it.
func (req *Request) normalize() error {
	var problems errdefs.Problems
	if to := req.To; to != "" {
		if req.To = path.Clean(to); !path.IsAbs(to) || len(to) >= unix.PathMax || strings.Contains(to, "\x00") {
			problems.Addf(toField, "%.200q is not an absolute path", to)
		}
	}
	query := &req.Query
	if len(query.Paths) > maxQueryPaths {
		problems.Addf("paths", "%d paths; at most %d", len(query.Paths), maxQueryPaths)
	}
	cleaned := make([]string, len(query.Paths))
	for i, given := range query.Paths {
		cleaned[i] = path.Clean(given)
		if given == "" || path.IsAbs(given) || strings.HasPrefix(cleaned[i]+"/", "../") {
			problems.Addf(fmt.Sprintf("paths[%d]", i), "%.200q is not a path within the workspace, relative to it", given)
		}
	}
	if query.Paths = cleaned; slices.Contains(cleaned, ".") {
		query.Paths = nil
	}
	const digestDigits = 64
	if d := query.Digest; d != "" && (len(d) != digestDigits || strings.Trim(d, "0123456789abcdef") != "") {
		problems.Addf("digest", "%.80q is not the %d hexadecimal digits that a diff gives", d, digestDigits)
	}
	return problems.Err()
}
