package changes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/sandbox/disk"
)

// job is what a helper is asked to do.
type job struct {
	op    changesmsg.Op
	query changesmsg.Query
	// ended says that the sandbox can write no more.
	ended bool
	// yield receives the changes, if op sends any.
	yield func(*changesmsg.Change) error
}

// access is how a helper runs, and how it reaches the host's side of a set.
type access struct {
	user   account.User
	cgroup cgroup.Placement
	// tree is a mount of the host's directory, or nil if that has gone.
	tree *os.File
	// other identifies that directory if it is not the one that the sandbox was given.
	other *changesmsg.Directory
}

// runInWorkspace is run with a set's own workspace, which it opens afresh.
func (st *Store) runInWorkspace(ctx context.Context, owner caller.Identity, s *set, j job) (changesmsg.Summary, error) {
	t, err := st.chooseTarget(owner, s, "", true)
	if err != nil {
		return changesmsg.Summary{}, err
	}
	defer t.close()
	return st.run(ctx, owner, s, t, j)
}

// run has a helper do j on a set and t, with the rights that owner has now. The caller
// holds the set's lock.
func (st *Store) run(ctx context.Context, owner caller.Identity, s *set, t target, j job) (none changesmsg.Summary, err error) {
	var a access
	if a.user, err = helperUser(owner, s.Record); err != nil {
		return none, err
	}
	if t.file != nil {
		if a.tree, err = st.treeFor(a.user, t.file); err != nil {
			return none, err
		}
		defer a.tree.Close()
	}
	if !t.isWorkspaceOf(s) {
		a.other = &t.identity
	}
	var remove func()
	if a.cgroup, remove, err = st.host.PlaceHelper(owner.UID, cgroup.Limits{}); err != nil {
		return none, err
	}
	defer remove()
	if j.op == changesmsg.Apply {
		return st.apply(ctx, s, j, a)
	}
	return st.call(ctx, s, j, a)
}

// helperUser returns the workload's user, less the groups that its owner has lost since.
func helperUser(owner caller.Identity, record Record) (account.User, error) {
	user := account.User{UID: record.UID, GID: record.GID, Groups: []int{record.GID}}
	switch {
	case owner.IsRoot() || record.UID == account.WorkloadID:
		return user, nil
	case record.UID != int(owner.UID):
		return user, errdefs.New(errdefs.PermissionDenied, "", "sandbox %s ran as uid %d, and only an admin may act as that user", record.ID, record.UID)
	}
	user.Groups = []int{int(owner.GID)}
	for _, gid := range owner.Groups {
		user.Groups = append(user.Groups, int(gid))
	}
	if !slices.Contains(user.Groups, user.GID) {
		user.GID = int(owner.GID)
	}
	return user, nil
}

// treeFor returns a detached, writable mount of dir, with its owners as user's workload sees them.
func (st *Store) treeFor(user account.User, dir *os.File) (*os.File, error) {
	tree, err := detached.Tree(dir, true)
	if err != nil || user.UID != account.WorkloadID {
		return tree, err
	}
	if err := st.host.MapRoot(tree); err != nil {
		return nil, errors.Join(err, tree.Close())
	}
	return tree, nil
}

// call starts a helper for j, and returns its summary.
func (st *Store) call(ctx context.Context, s *set, j job, a access) (summary changesmsg.Summary, err error) {
	upper, base, shown, err := s.openFiles(j)
	defer ipc.CloseAll([]*os.File{upper, base, shown})
	if err != nil {
		return summary, err
	}
	var files ipc.Files
	req := changesmsg.Request{
		Op: j.op, Query: j.query, User: a.user, Filter: st.host.Filter,
		Upper: files.Add(upper), Base: files.Add(base), Shown: files.Add(shown), Target: files.Add(a.tree), Other: a.other,
		ID: s.ID, Since: s.Created, Ended: j.ended, Held: s.Held, Hold: s.Hold, Masked: s.Masked,
		// On some clocks one ctime in a few hundred is a whole second by chance.
		Precise: s.Directory.Birth%int64(time.Second) != 0,
	}
	helper := reexec.Helper{Role: changesmsg.Role, Options: reexec.Options{
		CgroupDir: a.cgroup.Dir, CgroupTasks: a.cgroup.Tasks, Limits: ipc.Limits{Bytes: changesmsg.MaxReplyBytes},
	}}
	err = reexec.Call(ctx, helper, req, files, func(r *changesmsg.Reply, _ reexec.Send) (bool, error) {
		switch {
		case r.Failure != nil:
			return true, classify(r.Failure)
		case r.Done != nil:
			summary = *r.Done
			return true, nil
		case r.Change == nil || j.yield == nil:
			return true, fmt.Errorf("%s: %w", changesmsg.Role, ipc.ErrProtocol)
		}
		return false, j.yield(r.Change)
	})
	if errors.Is(err, reexec.ErrKilled) {
		err = errdefs.New(errdefs.FileFailed, "", "%w; try again", err)
	}
	return summary, err
}

// openFiles opens the set's files that go with a request. The caller closes them, even after an error.
func (s *set) openFiles(j job) (upper, base, shown *os.File, _ error) {
	layer := upperDir
	if s.Held {
		layer = held.Dir
	}
	// Once the sandbox has ended there are no checksums to store, and the disk may be full.
	sums := filepath.Join(s.dir, shownFile)
	if j.ended || j.op != changesmsg.Diff && j.op != changesmsg.Apply {
		sums = os.DevNull
	}
	upper, upperErr := disk.Open(s.dir, layer, unix.O_PATH|unix.O_NOFOLLOW)
	base, baseErr := os.OpenFile(filepath.Join(s.dir, baseFile), os.O_RDWR|os.O_APPEND, 0)
	shown, shownErr := os.OpenFile(sums, os.O_RDWR|os.O_CREATE, 0o600)
	return upper, base, shown, errors.Join(upperErr, baseErr, shownErr)
}

// classify makes an error of a helper's failure. A helper may choose among three reasons only.
func classify(f *changesmsg.Failure) error {
	reason := errdefs.FileFailed
	if f.Reason == errdefs.Conflict || f.Reason == errdefs.PathNotFound {
		reason = f.Reason
	}
	return errdefs.New(reason, "", "%.4000s", f.Message)
}
