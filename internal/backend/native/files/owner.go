package files

import (
	"context"
	"os"
	"path"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/backend/native/nsmount"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/reexec"
)

// actor is one of a sandbox's users, with the host's ids.
type actor struct {
	UID, GID int
	Groups   []int
	// Privileged gives it the capabilities of the sandbox's root.
	Privileged bool
}

func (t Target) hasUsers() bool {
	return t.FirstID != 0 || t.StartInGuest != nil && t.Setup.User.UID == 0
}

// rootUser names root in a way that needs no look-up.
const rootUser = "0:0"

// actorFor returns the user that req names, and makes its paths absolute. It returns nil if the call
// is to run as one that names no user.
func (s *Service) actorFor(ctx context.Context, req *filesmsg.Request) (*actor, error) {
	if req.User == "" {
		return nil, nil //nolint:nilnil // As documented.
	}
	setup := s.target.Setup
	var root *actor
	if s.target.FixedMounts {
		root = &actor{UID: setup.User.UID, GID: setup.User.GID, Privileged: true}
	}
	id := &filesmsg.Identity{Groups: []uint32{0}}
	paths := []*[]byte{&req.Path, &req.NewPath}
	for i := range req.Entries {
		paths = append(paths, &req.Entries[i].Path)
	}
	relative := slices.DeleteFunc(paths, func(p *[]byte) bool { return len(*p) == 0 || (*p)[0] == '/' })
	if req.User != rootUser || len(relative) > 0 {
		id = nil
		lookUp := filesmsg.Request{Op: filesmsg.LookUp, User: req.User, Entry: filesmsg.Entry{Path: req.Path}}
		if err := s.withHelper(ctx, root, lookUp, func(h *helper) error {
			return h.await(lookUp, func(r filesmsg.Reply) error {
				if r.Identity != nil {
					id = r.Identity
				}
				return nil
			})
		}); err != nil {
			return nil, err
		}
	}
	who, ok := s.target.toHost(id)
	if !ok {
		return nil, (&filesmsg.Failure{Refusal: filesmsg.ErrNoUser}).Explain(*req)
	}
	for _, p := range relative {
		if *p = []byte(path.Join("/", string(id.Home), string(*p))); len(*p) > filesmsg.MaxPath {
			return nil, errdefs.New(errdefs.InvalidArgument, "path", "with the user's home, it is over %d bytes long", filesmsg.MaxPath)
		}
	}
	if id.UID != 0 {
		return who, nil
	} else if root == nil || req.Op == filesmsg.Watch {
		// A watch would outlast a copy of the mounts.
		return nil, nil //nolint:nilnil // As documented.
	}
	root.GID = who.GID
	return root, nil
}

// toHost converts what a helper says of a user. The result has no id that is not the sandbox's.
func (t Target) toHost(id *filesmsg.Identity) (who *actor, ok bool) {
	if id == nil {
		return nil, false
	}
	who = &actor{}
	if who.UID, ok = t.Setup.UIDs.ToHost(id.UID); !ok {
		return nil, false
	}
	for _, inside := range id.Groups {
		gid, ok := t.Setup.GIDs.ToHost(inside)
		if !ok {
			return nil, false
		}
		who.Groups = append(who.Groups, gid)
	}
	who.GID = who.Groups[0]
	return who, true
}

// ownerFor returns the other user as whom req must be done, or nil if there is none. A helper for a
// call that names no user has no capability, so it cannot override a file's mode as a sandbox's root can.
func (s *Service) ownerFor(ctx context.Context, req filesmsg.Request) (owner *actor) {
	first := s.target.FirstID
	// In a guest it can, but what it writes is to have the same owner as natively.
	if first == 0 && (!s.target.hasUsers() || req.Op != filesmsg.Write) {
		return nil
	}
	isOthers := func(id int) bool { return first < id && id < first+account.BlockSize }
	req.FindOwner = true
	// If this fails, the request itself is as likely to, and says why.
	_ = s.withHelper(ctx, nil, req, func(h *helper) error {
		return h.await(req, func(r filesmsg.Reply) error {
			if r.Owner != nil && isOthers(r.Owner.UID) {
				if owner = (&actor{UID: r.Owner.UID, GID: r.Owner.GID}); !isOthers(owner.GID) {
					owner.GID = s.target.Setup.User.GID
				}
			}
			return nil
		})
	})
	return owner
}

// withIDMaps adds the maps of the sandbox's user namespace, if it has one.
func (t Target) withIDMaps() Target {
	convert := func(ids []syscall.SysProcIDMap) (m filesmsg.IDMap) {
		for _, r := range ids {
			m = append(m, filesmsg.IDRange{Inside: uint32(r.ContainerID), Host: uint32(r.HostID), Size: uint32(r.Size)}) //nolint:gosec // They are ids.
		}
		return m
	}
	if t.FirstID != 0 {
		uids, gids := idmap.RootMaps(t.Setup.User, t.FirstID)
		t.Setup.UIDs, t.Setup.GIDs = convert(uids), convert(gids)
	}
	return t
}

// as returns the target for a helper that runs as who, unless that is nil.
func (t Target) as(who *actor) Target {
	if who == nil {
		return t
	}
	user := &t.Setup.User
	// It keeps the workload's groups, as every user inside does, so a file that is closed to one stays closed.
	user.UID, user.GID, user.Groups = who.UID, who.GID, slices.Concat(user.Groups, []int{user.GID}, who.Groups)
	// Such a user can own nothing on the host.
	t.Setup.Guarded, t.Setup.StagingDirs = false, nil
	if t.privileged = who.Privileged; t.privileged {
		// Its user namespace lacks the usual real uid. The caller cannot take this one either.
		user.RealUID = t.FirstID + account.Nobody
	}
	return t
}

// addNamespaces has a helper start in a user namespace where it can keep the capabilities of the sandbox's
// root, and returns the mounts that it is to enter. From there it could not join the sandbox's own.
//
// The namespace maps the ids that the sandbox's does, each to itself, so the capabilities reach the
// same files. Its id 0 is the first of the sandbox's block, which owns none.
func (t Target) addNamespaces(options *reexec.Options) (tree *os.File, err error) {
	same := func(ids filesmsg.IDMap) []syscall.SysProcIDMap {
		table := []syscall.SysProcIDMap{{HostID: t.FirstID, Size: 1}}
		for _, r := range ids {
			table = append(table, syscall.SysProcIDMap{ContainerID: int(r.Host), HostID: int(r.Host), Size: int(r.Size)})
		}
		return table
	}
	options.Cloneflags |= unix.CLONE_NEWUSER | unix.CLONE_NEWNS
	options.UIDMappings, options.GIDMappings = same(t.Setup.UIDs), same(t.Setup.GIDs)
	options.Capabilities = filesmsg.Capabilities | harden.SetupCapabilities
	namespace, err := os.Open(t.Setup.Init + "/ns/mnt")
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	return nsmount.CloneAll(namespace)
}
