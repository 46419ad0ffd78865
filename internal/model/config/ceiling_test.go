package config

import (
	"os"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/caller"
)

func TestAUsersCeilingBeatsItsGroupsWhichBeatTheDefault(t *testing.T) {
	c, err := Parse([]byte(`
network:
  ceiling: {rules: [a.test], loopback_ports: [5432]}
  user_ceilings:
    1001: {rules: any}
    1002: {rules: []}
  group_ceilings:
    50: {rules: [b.test]}
    60: {rules: [c.test]}
`))
	if err != nil {
		t.Fatal(err)
	}
	for _, tc := range []struct {
		who  caller.Identity
		want string
	}{
		{caller.Identity{UID: 1000, GID: 1000}, "a.test localhost:5432"},
		{caller.Identity{UID: 1000, GID: 50}, "b.test localhost:5432"},
		{caller.Identity{UID: 1000, GID: 50, Groups: []uint32{60}}, "b.test c.test localhost:5432"},
		{caller.Identity{UID: 1001, GID: 50}, "a.test b.test c.test localhost:5432"},
		{caller.Identity{UID: 1002, GID: 50}, "localhost:5432"},
	} {
		var permitted []string
		for _, entry := range []string{"a.test", "b.test", "c.test", "localhost:5432", "localhost:22"} {
			rule, _, _ := policy.Parse(entry)
			if _, err := policy.New(c.Network.Operator(tc.who.UID, tc.who.GIDs()), policy.Request{Mode: policy.Allowlist, Allow: []policy.Rule{rule}}); err == nil {
				permitted = append(permitted, entry)
			}
		}
		if got := strings.Join(permitted, " "); got != tc.want {
			t.Errorf("%+v may ask for %q, want %q", tc.who, got, tc.want)
		}
	}
}

func TestABadConfigIsRefusedWithItsCause(t *testing.T) {
	for text, want := range map[string]string{
		"admin: [0]":                                   `"admins"`,
		"admins: [no-such-user-here]":                  "no-such-user-here",
		"shared_roots: [srv]":                          "not an absolute path",
		"shared_roots:\n# - /srv":                      "shared_roots has no value",
		"defaults: {memory: lots}":                     "not a size",
		"defaults: {pids: 0}":                          "every sandbox is bounded",
		"per_caller: {sandboxes: 0}":                   "at least 1",
		"network:\n  floor:\n  - a.test\n  - '*'":      "line 4",
		"network:\n  ceiling:\n    rules:\n    # - a":  "write [] to permit nothing",
		"network: {ceiling: {rule: []}}":               `"rules"`,
		"network: {ceiling: {modes: [open]}}":          "open",
		"network: {ceiling: {brokers: [nonsense]}}":    "nonsense",
		"network: {stand_in_range: 198.18.0.0/31}":     "stand_in_range",
		"network: {no_proxy: [a.test]}":                "without proxy",
		"network: {proxy: 'ftp://u:hunter2@a.test:1'}": "proxy",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v, want an error with %q", text, err, want)
		}
	}
}

func TestNoFileBoundsEverySandboxAndSharesEveryPath(t *testing.T) {
	c, err := Load("")
	if err != nil || c.Defaults.Memory == 0 || c.Defaults.Pids == 0 || c.SharedRoots != nil || !c.IsAdmin(0) || c.IsAdmin(1000) {
		t.Fatalf("%+v, %v", c, err)
	}
	c, err = Parse([]byte("shared_roots: []\nadmins: []"))
	if err != nil || c.SharedRoots == nil || c.IsAdmin(0) {
		t.Errorf("empty lists should mean none: %+v, %v", c, err)
	}
}

func TestAnEmptyFileIsNotTakenForTheDefaults(t *testing.T) {
	path := t.TempDir() + "/config.yaml"
	for text, accepted := range map[string]bool{"": false, "\n": false, "{}": true, "# admins: [0]\n": true} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Load(path); (err == nil) != accepted {
			t.Errorf("%q: %v", text, err)
		}
	}
}
