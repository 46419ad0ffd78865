// Package passwd reads the formats of /etc/passwd and /etc/group. It is pure. The text
// may be a workload's, so a line that is malformed is skipped, as the C library does.
package passwd

import (
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
)

// User is a line of /etc/passwd.
type User struct {
	Name        string
	UID, GID    uint32
	Home, Shell string
}

// Group is a line of /etc/group.
type Group struct {
	Name    string
	GID     uint32
	Members []string
}

// records yields the fields of each line that has count of them, a name, and an id in the third.
func records(text string, count int) iter.Seq2[[]string, uint32] {
	return func(yield func([]string, uint32) bool) {
		for line := range strings.Lines(text) {
			fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", count+1)
			// "+" and "-" begin the lines for NIS.
			if len(fields) != count || fields[0] == "" || strings.ContainsAny(fields[0][:1], "#+-") || strings.Contains(line, "\x00") {
				continue
			}
			if id, ok := parseID(fields[2]); ok && !yield(fields, id) {
				return
			}
		}
	}
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil
}

// Users yields the users in the text of /etc/passwd.
func Users(text string) iter.Seq[User] {
	return func(yield func(User) bool) {
		for f, uid := range records(text, 7) {
			if gid, ok := parseID(f[3]); ok && !yield(User{Name: f[0], UID: uid, GID: gid, Home: f[5], Shell: f[6]}) {
				return
			}
		}
	}
}

// Groups yields the groups in the text of /etc/group.
func Groups(text string) iter.Seq[Group] {
	return func(yield func(Group) bool) {
		for f, gid := range records(text, 4) {
			if !yield(Group{Name: f[0], GID: gid, Members: strings.FieldsFunc(f[3], func(r rune) bool { return r == ',' })}) {
				return
			}
		}
	}
}

// Identity is a user with all of its groups, the primary one first.
type Identity struct {
	User
	Groups []uint32
}

// Resolve finds USER or USER:GROUP, each a name or a number, in the texts of the two files. As in Docker, a
// number need not be listed, and a GROUP takes the place of all of the user's groups.
func Resolve(who, passwd, group string) (Identity, error) {
	userName, groupName, hasGroup := strings.Cut(who, ":")
	uid, isNumber := parseID(userName)
	user, found := find(Users(passwd), func(u User) bool { return u.Name == userName || isNumber && u.UID == uid })
	if !found && !isNumber {
		return Identity{}, fmt.Errorf("the sandbox's /etc/passwd has no user %q", userName)
	} else if !found {
		user = User{UID: uid, GID: uid, Home: "/"}
	}
	if hasGroup {
		gid, isNumber := parseID(groupName)
		if g, found := find(Groups(group), func(g Group) bool { return g.Name == groupName }); found {
			gid = g.GID
		} else if !isNumber {
			return Identity{}, fmt.Errorf("the sandbox's /etc/group has no group %q", groupName)
		}
		user.GID = gid
		return Identity{user, []uint32{gid}}, nil
	}
	id := Identity{user, []uint32{user.GID}}
	for g := range Groups(group) {
		if g.GID != user.GID && slices.Contains(g.Members, user.Name) {
			id.Groups = append(id.Groups, g.GID)
		}
	}
	return id, nil
}

func find[T any](all iter.Seq[T], matches func(T) bool) (first T, found bool) {
	for entry := range all {
		if matches(entry) {
			return entry, true
		}
	}
	return first, false
}
