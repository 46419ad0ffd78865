package git

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/caller"
)

const (
	// teardownTimeout is short because an export at a sandbox's end holds up the teardown.
	teardownTimeout = 20 * time.Second
	exportTimeout   = 30 * time.Minute
	tidyTimeout     = 10 * time.Second
)

// Report says what the host's repositories have of a sandbox's work.
type Report struct {
	SandboxID    string
	Repositories []Exported
	// Notices tell the user what arrived, and how to merge it.
	Notices []advice.Message
	// waiting answers gitmsg.Preview.
	waiting bool
}

// Exported is the result for one repository.
type Exported struct {
	// Worktree is the repository's path on the host.
	Worktree string
	*gitmsg.Result
	// superproject is the worktree above a submodule that was cloned in the sandbox.
	superproject string
}

// Find returns the id of the owner's ended sandbox that has kept commits and is named
// ref, or whose id begins with ref, given minPrefix characters. It returns "" and no error
// if the owner has no kept commits at all.
func (s *Store) Find(owner uint32, ref string, minPrefix int) (string, error) {
	var matches []string
	kept := s.Kept(owner)
	for _, id := range kept {
		record, _ := readRecord(s.dirOf(owner, id)) // The id still finds an unreadable one.
		if record.Name == ref || len(ref) >= minPrefix && strings.HasPrefix(id, ref) {
			matches = append(matches, id)
		}
	}
	switch {
	case len(matches) == 1:
		return matches[0], nil
	case len(matches) > 1:
		return "", errdefs.New(errdefs.InvalidArgument, "sandbox", "%q matches %s; give a whole id", ref, strings.Join(matches, ", "))
	case len(kept) > 0:
		return "", errdefs.New(errdefs.SandboxNotFound, "sandbox", "there is no sandbox %.80q; commits are kept of %s", ref, strings.Join(kept, ", "))
	}
	return "", nil
}

// Export hands back the new commits of one of the owner's sandboxes, running or ended.
// id must be a sandbox's whole id, and never a caller's text.
func (s *Store) Export(ctx context.Context, owner caller.Identity, id string) (Report, error) {
	report, err := s.export(ctx, owner, id, gitmsg.Export)
	if err == nil && len(report.Notices) == 0 {
		report.Notices = []advice.Message{{Text: "sandbox " + id + " has no commits left to hand back"}}
	}
	return report, err
}

// Waits reports whether a sandbox's work in git is to arrive when its change set is applied.
func (s *Store) Waits(owner uint32, id string) bool {
	record, err := readRecord(s.dirOf(owner, id))
	return err == nil && record.waits()
}

// Accept brings the work for which Waits is true to the host's branches, once the sandbox's changes have been applied.
func (s *Store) Accept(ctx context.Context, owner caller.Identity, id string) (Report, error) {
	return s.export(ctx, owner, id, gitmsg.Accept)
}

// Forecast reports, in each repository's Changes, what Accept would do. A failure is reported as a change too, so that it holds up no diff.
func (s *Store) Forecast(ctx context.Context, owner caller.Identity, id string) (report Report) {
	ctx, cancel := context.WithTimeout(ctx, teardownTimeout)
	defer cancel()
	dir := s.dirOf(owner.UID, id)
	unlock, err := s.lock(ctx, dir)
	if err == nil {
		defer unlock()
		report, err = s.apply(ctx, owner, dir, gitmsg.Forecast, false)
	}
	if err != nil {
		unread := gitmsg.Change{Kind: "other", How: "changed", Detail: "not all could be read: " + err.Error()}
		report.Repositories = append(report.Repositories, Exported{Result: &gitmsg.Result{Changes: []gitmsg.Change{unread}}})
	}
	return report
}

func (s *Store) export(ctx context.Context, owner caller.Identity, id string, action gitmsg.Action) (Report, error) {
	dir := s.dirOf(owner.UID, id)
	unlock, err := s.lock(ctx, dir)
	if err != nil {
		return Report{}, err
	}
	defer unlock()
	if err := context.Cause(s.open); err != nil {
		return Report{}, err
	}
	// Checked before the export, which misses whatever is committed after it has begun.
	ended := s.hasEnded(dir)
	report := Report{SandboxID: id}
	if hasRecord(dir) {
		ctx, cancel := context.WithTimeout(ctx, exportTimeout)
		defer cancel()
		defer context.AfterFunc(s.open, cancel)()
		if report, err = s.apply(ctx, owner, dir, action, ended); err != nil {
			if len(report.Notices) > 0 {
				err = fmt.Errorf("%w; but %.500w", err, report.Notices[0])
			}
			if action == gitmsg.Accept {
				return Report{}, notAcceptedError(id, err)
			}
			return Report{}, keptError(dir, err)
		}
		if ended {
			err = s.remove(dir)
		}
	}
	return report, err
}

// Discard drops the kept commits of one of the owner's ended sandboxes. id is as for Export.
func (s *Store) Discard(ctx context.Context, owner caller.Identity, id string) (Report, error) {
	dir := s.dirOf(owner.UID, id)
	unlock, err := s.lock(ctx, dir)
	if err != nil {
		return Report{}, err
	}
	defer unlock()
	if s.isLive(dir) {
		return Report{}, errdefs.New(errdefs.InvalidArgument, "discard", "sandbox %s is still using its git directory; tear it down first", id)
	}
	report := Report{SandboxID: id}
	if hasRecord(dir) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), teardownTimeout)
		defer cancel()
		report = s.unpin(ctx, owner, dir)
	}
	return report, s.remove(dir)
}

// DiscardWaiting drops the work for which Waits is true. viewer may be an admin, and not the sandbox's owner.
func (s *Store) DiscardWaiting(ctx context.Context, viewer caller.Identity, owner uint32, id string) error {
	if viewer.UID != owner {
		who, err := readOwner(s.dirOf(owner, id))
		if who == nil {
			return cmp.Or(err, fmt.Errorf("only uid %d can drop the commits of sandbox %s", owner, id))
		}
		viewer = *who
	}
	_, err := s.Discard(ctx, viewer, id)
	return err
}

// unpin removes the pins of an ended sandbox whose work is not wanted. A repository
// that cannot be reached gets a notice instead of an error.
func (s *Store) unpin(ctx context.Context, owner caller.Identity, dir string) Report {
	report, err := s.apply(ctx, owner, dir, gitmsg.Discard, true)
	if err != nil {
		report.Notices = append(report.Notices, pinsLeftNotice(report.SandboxID, err))
	}
	return report
}

// Tidy cleans up after the helpers that died with the last supervisor, and removes the pins
// of lost sandboxes that have nothing to hand back. It must follow every Adopt, and may be slow.
func (s *Store) Tidy() {
	for _, dir := range s.inherited {
		if err := s.tidy(dir); err != nil && s.open.Err() == nil {
			s.host.Log.Warn("cannot tidy a sandbox's repository; its owner's export or discard will", "sandbox", filepath.Base(dir), "error", err)
		}
	}
}

func (s *Store) tidy(dir string) error {
	unlock, err := s.lock(s.open, dir)
	if err != nil {
		return err
	}
	defer unlock()
	if !hasRecord(dir) || s.open.Err() != nil {
		return nil
	}
	who, err := readOwner(dir)
	if who == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(s.open, tidyTimeout)
	defer cancel()
	_, err = s.apply(ctx, *who, dir, gitmsg.Tidy, s.hasEnded(dir))
	return err
}
