package changes

import (
	"context"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
)

// minIDPrefix is the length of the shortest prefix that stands for an id.
const minIDPrefix = 4

// Found is a sandbox that a reference names.
type Found struct {
	ID string
	// Current says that the reference is the name of a live sandbox of the viewer's.
	Current bool
	// CopyOnWrite and Guarded say which kinds of set the sandbox can have.
	CopyOnWrite, Guarded bool
}

// find returns the set that ref names, or nil if ref names a sandbox that could have
// a set but has none.
func (st *Store) find(ctx context.Context, viewer caller.Identity, ref string) (*set, error) {
	box, notFound := st.host.FindSandbox(ctx, viewer, ref)
	if notFound != nil && (ref == "" || ctx.Err() != nil) {
		return nil, notFound
	}
	// A live sandbox's name means that sandbox, as in every other call.
	if box.Current && (box.CopyOnWrite || len(st.setsOf(box.ID, true)) > 0) {
		ref = box.ID
	}
	heirs := st.where(func(s *set) bool {
		return s.visibleTo(viewer) && (slices.Contains(s.replaces, ref) || slices.Contains(s.replaces, box.ID))
	})
	switch matches := st.match(viewer, ref); {
	case len(matches) == 1:
		return matches[0], nil
	case len(matches) > 1:
		return nil, errdefs.New(errdefs.InvalidArgument, "sandbox", "%q matches %d change sets; give one of the ids that %w lists", ref, len(matches), advice.Call("ListChangeSets", ""))
	case len(heirs) > 0:
		return nil, errdefs.New(errdefs.SandboxNotFound, "sandbox", "a later sandbox has taken over the held files of %.80q; review them with %w", ref, advice.CallWith("DiffChanges", heirs[0].ID, "patch"))
	case notFound != nil:
		return nil, errdefs.New(errdefs.SandboxNotFound, "sandbox", "there is no change set %.80q; %w lists them", ref, advice.Call("ListChangeSets", ""))
	case !box.CopyOnWrite && !box.Guarded:
		return nil, errdefs.New(errdefs.InvalidArgument, "sandbox", "sandbox %s has no guarded directory and no copy-on-write workspace; launch one with %w", box.ID, advice.Field("workspace.copy_on_write", ""))
	}
	// An admin may have named another owner's sandbox.
	if matches := st.match(viewer, box.ID); len(matches) > 0 {
		return matches[0], nil
	}
	return nil, nil
}

// match returns the sets that ref may mean: by id, else by a name of the
// viewer's own, else by prefix.
func (st *Store) match(viewer caller.Identity, ref string) []*set {
	for _, means := range []func(*set) bool{
		func(s *set) bool { return s.ID == ref },
		func(s *set) bool { return s.Name == ref && s.OwnerUID == viewer.UID },
		func(s *set) bool { return len(ref) >= minIDPrefix && strings.HasPrefix(s.ID, ref) },
	} {
		if matches := st.where(func(s *set) bool { return s.visibleTo(viewer) && means(s) }); len(matches) > 0 {
			return matches
		}
	}
	return nil
}

// withSet runs fn on the set that ref names, under the set's lock. It does nothing if
// the set has been removed.
func (st *Store) withSet(ctx context.Context, viewer caller.Identity, ref string, fn func(*set) error) error {
	s, err := st.find(ctx, viewer, ref)
	if err != nil || s == nil {
		return err
	}
	// A launch and a teardown need the lock too.
	if writer := s.writer.Load(); writer != nil {
		if err := (*writer).AwaitStable(ctx); err != nil {
			return err
		}
	}
	if err := s.lock(ctx); err != nil {
		return err
	}
	defer s.unlock()
	if s.removed {
		return nil
	}
	return fn(s)
}
