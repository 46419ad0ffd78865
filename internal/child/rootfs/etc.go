package rootfs

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/passwd"
	"github.com/cordon/cordon/internal/model/rootplan"
)

// mountEtc overlays generated files on the host's /etc. A bind mount over each file would not
// last: the kernel removes it when the host renames a new file into place. An overlay also
// makes any socket in /etc unreachable. written is called just before the overlay is mounted.
func mountEtc(plan rootplan.Plan, system passwd.Accounts, written func() error) error {
	if plan.Image != nil {
		return nil
	}
	if plan.Runtime {
		if err := refuseTwins("/etc"); err != nil {
			return err
		}
	}
	const etc = stage + "/etc"
	for name, text := range etcFiles(plan, system) {
		if err := os.WriteFile(etc+"/"+name, []byte(text), 0o644); err != nil {
			return err
		}
	}
	if err := copyCertificates(plan); err != nil {
		return err
	}
	if err := written(); err != nil {
		return err
	}
	const flags = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV
	if err := unix.Mount("overlay", etc, "overlay", flags, "lowerdir="+etc+":/etc"); err != nil {
		return fmt.Errorf("overlayfs: %w", err)
	}
	return nil
}

const nobody = 65534

const rootPasswd = "root:x:0:0::/root:/bin/sh\n"

// readSystemAccounts returns the host's system accounts. A file that cannot be read has none.
func readSystemAccounts(plan rootplan.Plan) passwd.Accounts {
	if plan.Image != nil {
		return passwd.Accounts{}
	}
	read := func(name string) string {
		text, _ := os.ReadFile(name)
		return string(text)
	}
	return passwd.System(read(passwd.UsersFile), read(passwd.GroupsFile), read(passwd.SettingsFile))
}

// etcFiles returns the generated files for the host's /etc. Scripts look up the system's accounts by name.
func etcFiles(plan rootplan.Plan, system passwd.Accounts) map[string]string {
	a := plan.Account
	files := accountFiles(a)
	users := []byte(files["passwd"] + rootPasswd)
	for _, u := range system.Users {
		if u.UID != 0 && int(u.UID) != a.UID {
			users = fmt.Appendf(users, "%s:x:%d:%d::%s:%s\n", u.Name, u.UID, u.GID, u.Home, u.Shell)
		}
	}
	if a.UID != nobody {
		users = append(users, "nobody:x:65534:65534::/nonexistent:/bin/false\n"...)
	}
	groups, listed := []byte(files["group"]), a.GIDs()
	for _, g := range slices.Concat([]passwd.Group{{Name: "root"}}, system.Groups, []passwd.Group{{Name: "nogroup", GID: nobody}}) {
		if !slices.Contains(listed, int(g.GID)) {
			groups, listed = fmt.Appendf(groups, "%s:x:%d:%s\n", g.Name, g.GID, strings.Join(g.Members, ",")), append(listed, int(g.GID))
		}
	}
	files["passwd"], files["group"] = string(users), string(groups)
	files["nsswitch.conf"] = "passwd: files\ngroup: files\nhosts: files dns\nservices: files\nprotocols: files\n"
	// Show the shadow files empty, since a caller in the shadow group could read the host's. The others list its people.
	for _, name := range []string{"shadow", "shadow-", "gshadow", "gshadow-", "passwd-", "group-", "subuid", "subuid-", "subgid", "subgid-"} {
		files[name] = ""
	}
	maps.Copy(files, networkFiles(plan))
	return files
}

// accountFiles returns the workload's own passwd and group entries. They go first in those
// files, since lookups take the first match.
func accountFiles(a rootplan.Account) map[string]string {
	var group strings.Builder
	for _, g := range a.Groups {
		fmt.Fprintf(&group, "%s:x:%d:%s\n", g.Name, g.GID, a.Name)
	}
	return map[string]string{
		"passwd": fmt.Sprintf("%s:x:%d:%d::%s:/bin/sh\n", a.Name, a.UID, a.Groups[0].GID, a.Home),
		"group":  group.String(),
	}
}

// hostGroups returns the group entries for the other groups of a workload that is root. They do not get
// their names on the host, since an image may give a group of such a name, like sudo, rights of its own.
func hostGroups(a rootplan.Account) string {
	var text []byte
	others, _ := a.User().OtherGroups()
	for n, gid := range others {
		text = fmt.Appendf(text, "host-%d:x:%d:\n", gid, account.FirstGroup+n)
	}
	return string(text)
}

func networkFiles(plan rootplan.Plan) map[string]string {
	return map[string]string{
		"hostname":    plan.Hostname + "\n",
		"hosts":       "127.0.0.1 localhost " + plan.Hostname + "\n::1 localhost ip6-localhost " + plan.Hostname + "\n",
		"resolv.conf": "nameserver " + plan.Resolver + "\n",
	}
}
