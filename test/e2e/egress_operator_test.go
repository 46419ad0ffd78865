package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

func TestEgressFloorComesFirstAndCannotBeRemoved(t *testing.T) {
	s := harness.Start(t, harness.Config("network: {floor: [c.test]}"))
	box := egressLaunch(t, s.Caller, "--allow", "a.test", "--allow", "c.test.wild.test")
	egressEqualList(t, "rules", box.allowed(), "!c.test", "a.test", "c.test.wild.test")

	for _, rule := range []string{"c.test", "C.Test.", "c.test:443", "*.test"} {
		s.Supctl("launch", "--allow", "a.test", "--deny", rule).WantCode(125).WantErr("c.test", "operator")
		box.Supctl("deny", rule).WantCode(125).WantErr("c.test", "operator")
	}
	box.Supctl("revoke", "c.test").WantCode(125).WantErr("c.test", "operator")
	box.Supctl("revoke", "a.test").OK()
	box.reaches("https://c.test/")

	// Nor may a spec take the floor's host away by another route.
	shadow := egressLaunch(t, s.Caller, "--allow", "C.TEST.", "--deny", world.ServerC)
	shadow.Supctl("revoke", "c.test")
	shadow.Exec(egressCurl("https://c.test/")...).WantOut("c.test / via " + world.ServerC + "\n")

	egressLaunch(t, s.Caller, "--network", "allowlist").reaches("https://c.test/")
	egressLaunch(t, s.Caller).refuses("c.test", egressNotAllowed, "https://c.test/")
}

func TestEgressOperatorDenyListBeatsEverySpec(t *testing.T) {
	s := harness.Start(t, harness.Config("network: {deny: [bad.wild.test, "+world.ServerC+"]}"))
	for _, flags := range [][]string{{"--allow", "*.wild.test", "--allow", "c.test"}, {"--network", "public"}} {
		box := egressLaunch(t, s.Caller, flags...)
		box.reaches("http://good.wild.test/")
		denial := box.refuses("bad.wild.test", egressOperator, "http://bad.wild.test/")
		egressEqual(t, "rule", denial.GetRule(), "bad.wild.test")
		egressEqual(t, "suggested rule", denial.GetSuggestedRule(), "")
		box.refuses("bad.wild.test", egressOnWire, "-H", "Host: bad.wild.test", "http://good.wild.test/")
		box.refuses("c.test", egressOperator, "http://c.test/")
		box.Supctl("allow", "bad.wild.test").WantCode(125).WantErr("bad.wild.test", "operator")
	}
	s.Supctl("launch", "--allow", "bad.wild.test").WantCode(125).WantErr("bad.wild.test", "operator")
}

func TestEgressSpecBeyondTheCeilingIsRefusedNotTrimmed(t *testing.T) {
	s := harness.Start(t, harness.Config(`
network:
  ceiling:
    rules: ["*.wild.test", "a.test:443"]
    modes: [none, allowlist]
    private: [10.77.0.8/29]
    loopback_ports: [5000-5999]
    brokers: ["127.0.0.1:5001"]
`))
	for _, c := range []struct{ flag, within, beyond string }{
		{"--allow", "*.x.wild.test", "*.test"},
		{"--allow", "a.test:443", "a.test"},
		{"--allow", "y.wild.test:80", "y.wild.test:7/udp"},
		{"--allow", "y.wild.test", world.ServerA},
		{"--allow", "localhost:5432", "localhost:6000"},
		{"--network", "allowlist", "public"},
		{"--allow-private", world.ServerPrivate, "10.77.0.0/24"},
		{"--broker", "127.0.0.1:5001", "127.0.0.1:5002"},
	} {
		s.Sh("echo ran", "--allow", "x.wild.test", c.flag, c.within).WantOut("ran\n")
		s.Sh("echo ran", "--allow", "x.wild.test", c.flag, c.beyond).WantCode(125).WantErr(c.beyond, "operator").WantNowhere("ran\n")
	}

	box := egressLaunch(t, s.Caller, "--allow", "x.wild.test")
	box.Supctl("allow", "a.test:443", "c.test").WantCode(125).WantErr("c.test", "operator")
	box.Supctl("allow", "--private", "10.77.0.0/24").WantCode(125).WantErr("10.77.0.0/24", "operator")
	egressEqualList(t, "rules", box.allowed(), "x.wild.test")
	egressEqual(t, "a suggestion that the ceiling forbids", box.refuses("c.test", egressOperator, "http://c.test/").GetSuggestedRule(), "")
	box.Supctl("allow", box.refuses("a.test", egressNotAllowed, "https://a.test/").GetSuggestedRule()).OK()
	box.reaches("https://a.test/")
}

func TestEgressCeilingIsThatOfTheUserElseTheGroupsElseTheDefault(t *testing.T) {
	s := harness.Start(t, harness.Config(fmt.Sprintf(`
network:
  ceiling: {rules: [a.test], modes: [none, allowlist]}
  user_ceilings:
    %d: {rules: [b.test]}
  group_ceilings:
    43001: {rules: [c.test]}
    43002: {rules: [v6.test]}
`, harness.Bob.UID)))
	for name, c := range map[string]struct {
		user  harness.User
		hosts string
	}{
		"default":         {harness.Alice, "a.test"},
		"user over group": {harness.User{UID: harness.Bob.UID, GID: 43001}, "b.test"},
		"primary group":   {harness.User{UID: 41003, GID: 43001}, "c.test"},
		"two groups":      {harness.User{UID: 41004, GID: 42004, Groups: []uint32{43001, 43002}}, "c.test v6.test"},
	} {
		t.Run(name, func(t *testing.T) {
			user := s.T(t).As(c.user)
			for _, host := range []string{"a.test", "b.test", "c.test", "v6.test"} {
				if strings.Contains(c.hosts, host) {
					egressLaunch(t, user, "--allow", host).reaches("http://" + host)
				} else {
					user.Supctl("launch", "--allow", host).WantCode(125).WantErr(host, "operator")
				}
			}
			user.Supctl("launch", "--network", "public").WantCode(125).WantErr("public", "operator")
		})
	}
}

func TestEgressReloadReachesRunningSandboxes(t *testing.T) {
	s := harness.Start(t, harness.Config("network: {floor: [v6.test]}"))
	box := egressLaunch(t, s.Caller, "--allow", "a.test", "--allow", "b.test", "--allow", "x.wild.test")
	box.reaches("http://a.test/", "http://b.test/", "http://v6.test/", "http://x.wild.test/")
	wantCut := box.holdConnection("a.test")

	s.Reload(`network: {floor: [c.test], deny: [a.test], ceiling: {rules: [a.test, b.test]}}`)
	box.awaitReason(egressChanged, cordonv1.EventReason_EVENT_REASON_RELOADED)
	wantCut()
	box.reaches("http://b.test/", "http://c.test/")
	box.refuses("a.test", egressOperator, "http://a.test/")
	box.refuses("v6.test", egressOperator, "http://v6.test/")

	box.refuses("x.wild.test", egressOperator, "http://x.wild.test/")
	box.Supctl("allow", "y.wild.test").WantCode(125).WantErr("y.wild.test", "operator")
}

func TestEgressBadConfigKeepsTheOldPolicy(t *testing.T) {
	s := harness.Start(t, harness.Config("network: {floor: [c.test], deny: [b.test]}"))
	box := egressLaunch(t, s.Caller, "--network", "public")
	for config, named := range map[string]string{
		"network: {deny: ['a*.test']}":       "a*.test",
		"network: {denny: [a.test]}":         "denny",
		"network: {no_proxy: [a.test]}":      "no_proxy",
		"network: {deny: [a.test":            filepath.Base(s.ConfigFile),
		"network:\n  ceiling:\n    rules:\n": "rules has no value",
	} {
		seen := len(s.Log())
		if s.TryReload(config) {
			t.Fatalf("the supervisor accepted %q", config)
		}
		if news := s.Log()[seen:]; !strings.Contains(news, named) {
			t.Errorf("the log does not name %q: %s", named, news)
		}
	}
	box.refuses("b.test", egressOperator, "http://b.test/")
	box.reaches("http://a.test/")
	egressEqualList(t, "a new sandbox's rules", egressLaunch(t, s.Caller, "--network", "allowlist").allowed(), "!c.test")

	s.Reload("")
	box.reaches("http://b.test/")
}

func TestEgressStandInRangeIsTheOperatorsChoice(t *testing.T) {
	s := harness.Start(t, harness.Config("network: {stand_in_range: 203.0.113.0/24}"))
	box := egressLaunch(t, s.Caller, "--allow", "a.test")
	box.python(`say(socket.gethostbyname('a.test').rpartition('.')[0])`).WantOut("203.0.113\n")
	box.reaches("https://a.test/")
}
