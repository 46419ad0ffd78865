package plan

import (
	"fmt"
	"os/user"
	"regexp"
	"slices"
	"strconv"
	"syscall"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// otherHome is the workload's home where the usual one would be the host's.
const otherHome = "/run/home"

var accountName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.@-]*$`)

// CheckUser refuses a caller that asks to be somebody else.
func CheckUser(owner caller.Identity, asked *spec.User) error {
	reserved := func(uid uint32) bool { return uid == account.InitID || uid == account.WorkloadID }
	switch {
	case reserved(owner.UID):
		return errdefs.New(errdefs.PermissionDenied, "", "uid %d is reserved for the supervisor's own use", owner.UID)
	case asked == nil:
		return nil
	case asked.UID == account.InitID:
		return errdefs.New(errdefs.InvalidArgument, "spec.user", "uid %d is reserved for the supervisor's own use", asked.UID)
	case owner.IsRoot():
		return nil
	case asked.UID != owner.UID:
		return errdefs.New(errdefs.PermissionDenied, "spec.user", "only root may run a workload as another user; you are uid %d", owner.UID)
	case asked.GID != nil && *asked.GID != owner.GID && !slices.Contains(owner.Groups, *asked.GID):
		return errdefs.New(errdefs.PermissionDenied, "spec.user", "you are not in group %d", *asked.GID)
	}
	return nil
}

// Account chooses the workload's user: the caller, or for root the one that it names or
// the workspace's owner. It is never root.
func (r Request) Account(grants Grants) rootplan.Account {
	workspace, hasWorkspace := grants.Workspace()
	uid, gid, groups := r.Owner.UID, r.Owner.GID, r.Owner.Groups
	asked := r.Spec.User
	if r.Owner.IsRoot() {
		groups = nil
		switch {
		case asked != nil:
			uid, gid = asked.UID, primaryGroup(asked.UID)
		case hasWorkspace:
			stat := workspace.Info.Sys().(*syscall.Stat_t)
			uid, gid = stat.Uid, stat.Gid
		}
		// Root's group opens system files that the user was never given.
		if gid == 0 {
			gid = account.WorkloadID
		}
	}
	if asked != nil && asked.GID != nil {
		gid = *asked.GID
	}
	if uid == 0 || uid == account.InitID {
		uid, groups = account.WorkloadID, nil
		if gid == 0 || asked == nil {
			gid = account.WorkloadID
		}
	}
	chosen := newAccount(uid, gid, groups)
	chosen.Home = "/home/" + chosen.Name
	// With the full filesystem, /home is the host's. Profiles ask for the other home, whose path they know.
	if r.Spec.FullFilesystem || r.Spec.Env["HOME"] == otherHome {
		chosen.Home = otherHome
	}
	if r.Spec.Image != nil && r.Spec.Image.Root {
		chosen.Name, chosen.Home = "root", "/root"
	}
	return chosen
}

func primaryGroup(uid uint32) uint32 {
	if u, err := user.LookupId(fmt.Sprint(uid)); err == nil {
		if gid, err := strconv.ParseUint(u.Gid, 10, 32); err == nil {
			return uint32(gid)
		}
	}
	return uid
}

// newAccount takes names from the host's files where it can, and makes up the rest.
func newAccount(uid, gid uint32, supplementary []uint32) rootplan.Account {
	// Each lookup reads the whole group file.
	const maxLookups = 32
	chosen := rootplan.Account{Name: "cordon", UID: int(uid)}
	if u, err := user.LookupId(fmt.Sprint(uid)); err == nil && accountName.MatchString(u.Username) {
		chosen.Name = u.Username
	}
	others := slices.DeleteFunc(slices.Clone(supplementary), func(g uint32) bool { return g == gid })
	for i, id := range append([]uint32{gid}, others...) {
		group := rootplan.Group{Name: fmt.Sprint("group", id), GID: int(id)}
		if i == 0 {
			group.Name = chosen.Name
		}
		if i < maxLookups {
			if g, err := user.LookupGroupId(fmt.Sprint(id)); err == nil && accountName.MatchString(g.Name) {
				group.Name = g.Name
			}
		}
		chosen.Groups = append(chosen.Groups, group)
	}
	return chosen
}
