package sandbox

import (
	"fmt"
	"os"
	"os/user"
	"regexp"
	"slices"
	"strconv"
	"syscall"

	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/harden"
)

// Two ids that no account may have. They lie in a gap that distributions and
// systemd leave unused, and below 65,536, so that containers map them.
const (
	// InitID is the real uid of every sandbox's init.
	InitID = 65520
	// WorkloadID is the uid and gid of a workload that would otherwise be root.
	WorkloadID = 65521
)

var accountName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.@-]*$`)

// checkUser refuses a caller that asks to be somebody else.
func checkUser(owner caller.Identity, asked *spec.User) error {
	reserved := func(uid uint32) bool { return uid == InitID || uid == WorkloadID }
	switch {
	case reserved(owner.UID):
		return errdefs.New(errdefs.PermissionDenied, "", "uid %d is reserved for the supervisor's own use", owner.UID)
	case asked == nil:
		return nil
	case asked.UID == InitID:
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

func (b *builder) chooseUser() error {
	uid, gid, groups := b.owner.UID, b.owner.GID, b.owner.Groups
	asked := b.spec.User
	if b.owner.IsRoot() {
		groups = nil
		switch {
		case asked != nil:
			uid, gid = asked.UID, primaryGroup(asked.UID)
		case b.spec.Workspace.Source != "":
			stat := b.grants[0].info.Sys().(*syscall.Stat_t)
			uid, gid = stat.Uid, stat.Gid
		}
		// Root's group opens system files that the user was never given.
		if gid == 0 {
			gid = WorkloadID
		}
	}
	if asked != nil && asked.GID != nil {
		gid = *asked.GID
	}
	if uid == 0 || uid == InitID {
		uid, groups = WorkloadID, nil
		if gid == 0 || asked == nil {
			gid = WorkloadID
		}
	}
	b.root.Account = newAccount(uid, gid, groups)
	b.root.Account.Home = "/home/" + b.root.Account.Name
	if b.spec.FullFilesystem {
		// There, /home is the host's.
		b.root.Account.Home = spareHome
	}
	if b.spec.Image != nil && b.spec.Image.Root {
		b.root.Account.Name, b.root.Account.Home = "root", "/root"
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.setInfo(func() { b.runAs = &spec.User{UID: uid, GID: &gid} })
	return nil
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
func newAccount(uid, gid uint32, supplementary []uint32) rootfs.Account {
	// Each lookup reads the whole group file.
	const maxLookups = 32
	account := rootfs.Account{Name: "cordon", UID: int(uid)}
	if u, err := user.LookupId(fmt.Sprint(uid)); err == nil && accountName.MatchString(u.Username) {
		account.Name = u.Username
	}
	others := slices.DeleteFunc(slices.Clone(supplementary), func(g uint32) bool { return g == gid })
	for i, id := range append([]uint32{gid}, others...) {
		group := rootfs.Group{Name: fmt.Sprint("group", id), GID: int(id)}
		if i == 0 {
			group.Name = account.Name
		}
		if i < maxLookups {
			if g, err := user.LookupGroupId(fmt.Sprint(id)); err == nil && accountName.MatchString(g.Name) {
				group.Name = g.Name
			}
		}
		account.Groups = append(account.Groups, group)
	}
	return account
}

func identityOf(account rootfs.Account) harden.Identity {
	return harden.Identity{UID: account.UID, GID: account.Groups[0].GID, Groups: account.GIDs()}
}

// mapOwners gives root's files in a grant's tree to a workload that stands in for root.
func (b *builder) mapOwners(tree *os.File, g spec.Grant) error {
	if b.root.Account.UID != WorkloadID {
		return nil
	}
	if b.image.root != nil && g.Writable {
		// A mount takes one map only, so this one must do both jobs.
		return b.fence(tree, WorkloadID, g.Source)
	}
	switch err := b.manager.mapRoot(tree); {
	case err == nil:
		return nil
	case g.Writable:
		return errdefs.New(errdefs.HostUnsupported, g.Field+".source",
			"%s cannot be id-mapped (%w), which a workload needs in order to write as root; give it to another user, or choose one with --user", g.Source, err)
	}
	b.notice(fmt.Sprintf("%s cannot be id-mapped, so the workload reads only what any user may read there", g.Source))
	return nil
}
