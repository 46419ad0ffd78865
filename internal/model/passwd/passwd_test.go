package passwd

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

const (
	users  = "# a comment\n+nis:x:1:1:::\nshort:x:2\nbad:x:-3:3::/:\nroot:x:0:0::/root:/bin/sh\ndb:x:100:101:A database:/var/db:/bin/sh\ndb:x:7:7::/:\nlast:x:5:5::/l:"
	groups = "root:x:0:\ndb:x:101:db\ncerts:x:102:other,db\nnear:x:103:dba\nstaff:x:50:last"
)

func TestResolveFindsAUserWithItsGroups(t *testing.T) {
	for who, want := range map[string]string{
		"db": "db 100 /var/db [101 102]", "100": "db 100 /var/db [101 102]", "last": "last 5 /l [5 50]",
		"db:staff": "db 100 /var/db [50]", "db:9": "db 100 /var/db [9]", "1234": " 1234 / [1234]", "1234:certs": " 1234 / [102]",
		"+nis": `no user "+nis"`, "short": `no user "short"`, "bad": `no user "bad"`, ":db": `no user ""`, "db:": `no group ""`, "db:absent": `no group "absent"`,
	} {
		id, err := Resolve(who, users, groups)
		if got := fmt.Sprint(id.Name, " ", id.UID, " ", id.Home, " ", id.Groups); err == nil && got != want || err != nil && !strings.HasSuffix(err.Error(), want) {
			t.Errorf("%q is %q, %v; want %q", who, got, err, want)
		}
	}
}

func FuzzAUserThatIsReadSurvivesRewriting(f *testing.F) {
	f.Add(users)
	f.Fuzz(func(t *testing.T, text string) {
		for u := range Users(text) {
			line := fmt.Sprintf("%s:x:%d:%d::%s:%s\n", u.Name, u.UID, u.GID, u.Home, u.Shell)
			if again := slices.Collect(Users(line)); !slices.Equal(again, []User{u}) {
				t.Errorf("%+v became %+v", u, again)
			}
		}
	})
}

func TestSystemLeavesOutPeople(t *testing.T) {
	const users = "db:x:100:101::/var/db:/bin/sh\nsyslog:x:104:104::/home/syslog:/usr/sbin/nologin\nmac:x:501:501::/home/mac.linux:/bin/bash\n" +
		"early:x:600:600::/srv/early:/bin/sh\nann:x:1000:1000::/srv/ann:/bin/sh\n"
	const groups = "certs:x:102:ann,db,remote,mac\nmac:x:501:\nearly:x:600:\nteam:x:1001:db\n"
	for settings, want := range map[string]string{
		"#UID_MIN 5\nSYS_UID_MIN 5\n":   "[db syslog early] [{certs 102 [db]} {early 600 []}]",
		"UID_MIN\t 500\nGID_MIN 2000\n": "[db syslog] [{certs 102 [db]} {team 1001 [db]}]",
	} {
		var names []string
		system := System(users, groups, settings)
		for _, u := range system.Users {
			names = append(names, u.Name)
		}
		if got := fmt.Sprint(names, system.Groups); got != want {
			t.Errorf("with %q, got %s; want %s", settings, got, want)
		}
	}
}
