package unattended

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/process/caller"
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
		{"joined a group", []uint32{1}, in(1), in(1, 99), "1 [1]"},
		{"joined a group that it held already", []uint32{1, 2}, in(1), in(1, 2), "1 [1 2]"},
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

func TestAnOwnerIsAnAdminOnlyIfItWasThenAndIsNow(t *testing.T) {
	root := account{name: "root", groups: []uint32{0}}
	for text, now := range map[string]bool{"admins: [0]": true, "admins: []": false} {
		cfg, err := config.Parse([]byte(text))
		if err != nil {
			t.Fatal(err)
		}
		for _, then := range []bool{true, false} {
			if who, err := root.identityOf(root.ownerFor(caller.Identity{Admin: then}), cfg); err != nil || who.Admin != (then && now) {
				t.Errorf("an admin then: %t, and now %s: %+v, %v", then, text, who, err)
			}
		}
	}
}

func TestAUidThatIsLentToAnAccountIsRefused(t *testing.T) {
	const subuid = "\nnonsense\nalice:100000:65536\n1001:300000:1"
	for uid, refused := range map[uint32]bool{99999: false, 100000: true, 165535: true, 165536: false, 300000: true} {
		if err := checkNotSubordinate(uid, subuid); (err != nil) != refused {
			t.Errorf("uid %d: %v", uid, err)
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
