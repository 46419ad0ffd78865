package unattended

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/caller"
	"github.com/cordon/cordon/internal/config"
)

func TestAnOwnerHasNoGroupThatItLacksNowOrDidWithoutThen(t *testing.T) {
	cfg, err := config.Parse([]byte("network: {group_ceilings: {99: {rules: []}}}"))
	if err != nil {
		t.Fatal(err)
	}
	in := func(groups ...uint32) account { return account{name: "alice", gid: groups[0], groups: groups} }
	for _, c := range []struct {
		what      string
		held      []uint32
		then, now account
		want      string
	}{
		{"unchanged", []uint32{1, 2}, in(1, 2), in(1, 2), "1 [1 2]"},
		{"left a group", []uint32{1, 2}, in(1, 2), in(1), "1 [1]"},
		{"joined a group", []uint32{1}, in(1), in(1, 99), "1 [1 99]"},
		{"did without a group", []uint32{1}, in(1, 2), in(1, 2), "1 [1]"},
		{"held a group that is in no file", []uint32{1, 2}, in(1), in(1), "1 [1]"},
		{"left the group that it had switched to", []uint32{2, 1}, in(1, 2), in(1), "1 [1]"},
		{"ran as a group that is not the account's", []uint32{7}, in(1), in(1), "not in group 7"},
		{"was removed", []uint32{1}, in(1), account{}, "no longer exists"},
		{"gave its uid to another", []uint32{1}, in(1), account{name: "bob", gid: 1, groups: []uint32{1}}, "become the account bob"},
		{"has no account", []uint32{1, 2}, account{}, account{}, "1 []"},
		{"has no account, and its gid has a ceiling", []uint32{99}, account{}, account{}, "99 []"},
		{"would shed a ceiling", []uint32{1, 99}, account{}, account{}, "group 99 has a ceiling"},
	} {
		who, err := c.now.identityOf(c.then.ownerFor(caller.Identity{UID: 1000, GID: c.held[0], Groups: c.held[1:]}), cfg)
		if got := fmt.Sprint(who.GID, who.Groups); err == nil && got != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %s, %v; want %s", c.what, got, err, c.want)
		}
	}
}

func TestAUidThatMayHaveAnAccountElsewhereIsRefused(t *testing.T) {
	for _, c := range []struct {
		uid      uint32
		nsswitch string
		refused  bool
	}{
		{1234, "", false},
		{1234, "passwd: files [NOTFOUND=return] systemd # sss\ngroup: files sss\n#passwd: ldap", false},
		{1234, "passwd:\tsss files\n", true},
		{61184, "passwd: files\n", false},
		{61184, "passwd: files systemd\n", true},
	} {
		if err := checkNoAccount(c.uid, c.nsswitch); (err != nil) != c.refused {
			t.Errorf("uid %d with %q: %v", c.uid, c.nsswitch, err)
		}
	}
}
