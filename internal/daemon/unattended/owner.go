package unattended

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/daemon/schedule"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
)

// systemd gives the uids between these to accounts that are in no file, and hands
// them on to others later.
const firstSystemdUID, lastSystemdUID = 60001, 65519

// account is what the local account files say of a uid. It has no name if they say nothing.
type account struct {
	name string
	gid  uint32
	// groups includes gid.
	groups []uint32
}

func lookUp(uid uint32) (a account, err error) {
	u, err := user.LookupId(fmt.Sprint(uid))
	if _, unknown := errors.AsType[user.UnknownUserIdError](err); unknown || errors.Is(err, fs.ErrNotExist) {
		nsswitch, nsswitchErr := readOptional("/etc/nsswitch.conf")
		subuid, subuidErr := readOptional("/etc/subuid")
		return a, cmp.Or(nsswitchErr, subuidErr, checkNotSubordinate(uid, subuid), checkNoAccount(uid, nsswitch))
	}
	if err != nil {
		return a, fmt.Errorf("look uid %d up: %w", uid, err)
	}
	groups, err := u.GroupIds()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return a, fmt.Errorf("look the groups of uid %d up: %w", uid, err)
	}
	for _, text := range append([]string{u.Gid}, groups...) {
		gid, err := strconv.ParseUint(text, 10, 32)
		if err != nil {
			return a, fmt.Errorf("look the groups of uid %d up: %w", uid, err)
		}
		if !slices.Contains(a.groups, uint32(gid)) {
			a.groups = append(a.groups, uint32(gid))
		}
	}
	a.name, a.gid = u.Username, a.groups[0]
	return a, nil
}

func readOptional(path string) (string, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return string(text), err
}

// checkNotSubordinate refuses a uid that /etc/subuid lends to another account. Under that uid,
// that account's schedules would outlast its groups, and the account itself.
func checkNotSubordinate(uid uint32, subuid string) error {
	for line := range strings.Lines(subuid) {
		holder, numbers, _ := strings.Cut(strings.TrimSpace(line), ":")
		var first, count uint64
		if _, err := fmt.Sscanf(numbers, "%v:%v", &first, &count); err == nil && uint64(uid) >= first && uint64(uid)-first < count {
			return denied("uid %d is one that /etc/subuid lends to %s; schedules need an account's own uid", uid, holder)
		}
	}
	return nil
}

// checkNoAccount refuses a uid that is in no file but may have an account
// elsewhere, where it could be closed without the supervisor's knowing.
func checkNoAccount(uid uint32, nsswitch string) error {
	for line := range strings.Lines(nsswitch) {
		line, _, _ = strings.Cut(line, "#")
		database, sources, _ := strings.Cut(line, ":")
		if strings.TrimSpace(database) != "passwd" {
			continue
		}
		for source := range strings.FieldsSeq(sources) {
			isAction := strings.ContainsAny(source, "[=]")
			if isAction || source == "files" || source == "compat" || source == "systemd" && (uid < firstSystemdUID || uid > lastSystemdUID) {
				continue
			}
			return denied("uid %d is not in /etc/passwd, and the supervisor cannot ask %s whether it still has an account; schedules need a local one", uid, source)
		}
	}
	return nil
}

func denied(format string, args ...any) error {
	return errdefs.New(errdefs.PermissionDenied, "", format, args...)
}

func except(groups, others []uint32) []uint32 {
	return slices.DeleteFunc(slices.Clone(groups), func(gid uint32) bool { return slices.Contains(others, gid) })
}

// ownerFor returns the Owner to store for a caller, with how its groups differ from the account's.
func (a account) ownerFor(who caller.Identity) schedule.Owner {
	held := slices.Compact(slices.Sorted(slices.Values(append([]uint32{who.GID}, who.Groups...))))
	unlisted := except(held, a.groups)
	return schedule.Owner{
		UID: who.UID, GID: who.GID, Account: a.name, Admin: who.Admin, Env: who.Env,
		Groups: except(held, unlisted), Withheld: except(a.groups, held), Unlisted: unlisted,
	}
}

// joinedSince returns the groups that are new to both the account and the schedule's owner.
func (a account) joinedSince(owner schedule.Owner) []uint32 {
	return except(a.groups, slices.Concat(owner.Groups, owner.Withheld, owner.Unlisted))
}

// identityOf returns the rights that the caller had and its account still has. It
// gains none, since the caller may have been a container's user with the same uid.
// A uid with no account has its gid and no other group.
func (a account) identityOf(owner schedule.Owner, cfg *config.Config) (caller.Identity, error) {
	who := caller.Identity{
		UID: owner.UID, GID: owner.GID, Admin: owner.Admin && cfg.IsAdmin(owner.UID), Env: owner.Env,
		Groups: except(a.groups, slices.Concat(owner.Withheld, a.joinedSince(owner))),
	}
	switch {
	case a.name == "" && owner.Account != "":
		return who, denied("the account %s, which added the schedule, no longer exists", owner.Account)
	case a.name != owner.Account:
		return who, denied("uid %d has become the account %s since the schedule was added; add it again", owner.UID, a.name)
	case a.name == "" || slices.Contains(who.Groups, who.GID):
	case slices.Contains(who.Groups, a.gid):
		who.GID = a.gid
	default:
		return who, denied("the account %s is not in group %d, as which the schedule is to run", a.name, owner.GID)
	}
	if _, own := cfg.Network.UserCeilings[config.UID(who.UID)]; !own {
		// A group's ceiling can be lower than the default, so to drop it could raise that.
		for _, gid := range except(owner.Unlisted, append([]uint32{who.GID}, who.Groups...)) {
			if _, bound := cfg.Network.GroupCeilings[config.GID(gid)]; bound {
				return who, denied("group %d has a ceiling, and the account files do not say whether uid %d is still in it", gid, who.UID)
			}
		}
	}
	return who, nil
}

// authorize returns the owner's identity, if that could call the supervisor now.
func (r *Runner) authorize(owner schedule.Owner, job Job) (caller.Identity, error) {
	a, err := lookUp(owner.UID)
	if err != nil {
		return caller.Identity{}, err
	}
	who, err := a.identityOf(owner, r.manager.Config())
	if err != nil {
		return who, err
	}
	// The kernel decides, so that ACLs and the directories on the way count too.
	err = who.WithOpener(nil, func(opener *caller.Opener) error {
		socket, exists, err := opener.OpenSocket(r.socket)
		if err != nil {
			return err
		}
		if !exists {
			err = fmt.Errorf("%s: %w", r.socket, fs.ErrNotExist)
		}
		return errors.Join(err, socket.Close())
	})
	if err != nil {
		return who, denied("uid %d has no access to the supervisor's socket with the groups that the account files still give it: %w", who.UID, err)
	}
	// A new group gives the run nothing, but its ceiling binds as it would bind a login.
	if joined := a.joinedSince(owner); len(joined) > 0 {
		login := who
		login.Groups = slices.Concat(who.Groups, joined)
		if _, err := r.manager.Admit(login, new(job.Spec())); err != nil {
			return who, err
		}
	}
	return who, nil
}
