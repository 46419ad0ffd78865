package passwd

import (
	"slices"
	"strings"
)

// The host's files that System reads.
const (
	UsersFile    = "/etc/passwd"
	GroupsFile   = "/etc/group"
	SettingsFile = "/etc/login.defs"
)

// defaultFirstID is where the ids of people begin if login.defs does not say.
const defaultFirstID = 1000

// Accounts are users and groups.
type Accounts struct {
	Users  []User
	Groups []Group
}

// System returns the accounts that belong to a host's software, given the texts of its files. It leaves out
// people, the groups that are named for them, and their membership of other groups. A person has an id from
// UID_MIN on, or a home among people's homes: in a virtual machine on macOS, the first one is uid 501.
func System(passwd, group, settings string) (system Accounts) {
	firstUID, firstGID := setting(settings, "UID_MIN"), setting(settings, "GID_MIN")
	isPerson := map[string]bool{}
	for u := range Users(passwd) {
		hasHome := slices.ContainsFunc([]string{"/home/", "/Users/", "/var/home/"}, func(dir string) bool { return strings.HasPrefix(u.Home, dir) })
		// Ubuntu gives syslog a home there, but no shell.
		canLogIn := !strings.HasSuffix(u.Shell, "/nologin") && !strings.HasSuffix(u.Shell, "/false")
		if isPerson[u.Name] = u.UID >= firstUID || hasHome && canLogIn; !isPerson[u.Name] {
			system.Users = append(system.Users, u)
		}
	}
	for g := range Groups(group) {
		if g.GID < firstGID && !isPerson[g.Name] {
			// A member that is not listed may be a person in a directory service.
			g.Members = slices.DeleteFunc(g.Members, func(name string) bool { person, listed := isPerson[name]; return person || !listed })
			system.Groups = append(system.Groups, g)
		}
	}
	return system
}

// setting returns an id in the text of login.defs.
func setting(settings, name string) uint32 {
	id := uint32(defaultFirstID)
	for line := range strings.Lines(settings) {
		if rest, found := strings.CutPrefix(strings.TrimSpace(line), name); found {
			if value, ok := parseID(strings.TrimSpace(rest)); ok {
				id = value
			}
		}
	}
	return id
}
