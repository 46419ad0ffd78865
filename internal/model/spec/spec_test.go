package spec

import (
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
)

func fieldsOf(err error) []string {
	problems, _ := errors.AsType[errdefs.Problems](err)
	var fields []string
	for _, p := range problems {
		fields = append(fields, p.Field)
	}
	return fields
}

func TestABadSpecIsRefusedByField(t *testing.T) {
	host := Workspace{Source: "/w"}
	for _, c := range []struct {
		field string
		spec  Spec
	}{
		{"spec.name", Spec{Name: "-x"}},
		{"spec.name", Spec{Name: strings.Repeat("x", 64)}},
		{"spec.labels", Spec{Labels: map[string]string{"a b": ""}}},
		{`spec.labels["a"]`, Spec{Labels: map[string]string{"a": "\x1b[2J"}}},
		{"spec.workspace.source", Spec{Workspace: Workspace{Source: "relative"}}},
		{"spec.workspace.target", Spec{Workspace: Workspace{Target: "/"}}},
		{"spec.workspace.copy_on_write", Spec{Workspace: Workspace{CopyOnWrite: true}}},
		{"spec.workspace.git", Spec{Workspace: Workspace{Source: "/w", CopyOnWrite: true, Git: GitShared}}},
		{"spec.workspace.git", Spec{Workspace: Workspace{Git: GitPrivate}}},
		{"spec.workspace.git", Spec{Workspace: Workspace{Git: GitSync}}},
		{"spec.mounts", Spec{Mounts: make([]Mount, MaxMounts+1)}},
		{"spec.mounts[0].source", Spec{Mounts: []Mount{{}}}},
		{"spec.mounts[0].source", Spec{Mounts: []Mount{{Source: "/a\x00b"}}}},
		{"spec.mounts[0].target", Spec{Mounts: []Mount{{Source: "/a", Target: "/x/../proc/sys"}}}},
		{"spec.mounts[0].target", Spec{Mounts: []Mount{{Source: "/run"}}}},
		{"spec.mounts[0].target", Spec{Mounts: []Mount{{Source: "/a", Target: "/var/run/cordon/x"}}}},
		{"spec.mounts[1].target", Spec{Mounts: []Mount{{Source: "/a"}, {Source: "/b", Target: "/a/"}}}},
		{"spec.tmpfs[0].size_bytes", Spec{Tmpfs: []Tmpfs{{Target: "/cache"}}}},
		{"spec.hide[0]", Spec{Workspace: host, Hide: []string{""}}},
		{"spec.protect[0]", Spec{Workspace: host, Protect: []string{".."}}},
		{"spec.layout.outputs.source", Spec{Layout: Layout{Outputs: &Place{Source: "s3://bucket/x"}}}},
		{"spec.layout.scratch.target", Spec{Layout: Layout{Outputs: &Place{}, Scratch: &Place{Target: "/mnt/user-data/outputs/tmp"}}}},
		{"spec.layout.scratch.source", Spec{Layout: Layout{Outputs: &Place{Source: "/o"}, Scratch: &Place{Source: "/o/tmp"}}}},
		{"spec.layout.skills", Spec{Layout: Layout{Skills: map[string]*Place{"../x": {}}}}},
		{"spec.network.allow[1]", Spec{Network: Network{Allow: []string{"a.test", ""}}}},
		{"spec.network.deny[0]", Spec{Network: Network{Deny: []string{"a b"}}}},
		{"spec.network.allow_private[0]", Spec{Network: Network{AllowPrivate: []string{"a.test"}}}},
		{"spec.network.mode", Spec{Network: Network{Mode: new(policy.None), Allow: []string{"a.test"}}}},
		{"spec.network.ask_timeout", Spec{Network: Network{AskTimeout: time.Second}}},
		{"spec.broker.upstream", Spec{Broker: "unix:broker.sock"}},
		{"spec.broker.upstream", Spec{Broker: "a.test:0"}},
		{"spec.limits.memory_bytes", Spec{Limits: Limits{MemoryBytes: 512}}},
		{"spec.limits.cpus", Spec{Limits: Limits{CPUs: math.NaN()}}},
		{"spec.limits.pids", Spec{Limits: Limits{Pids: MaxPids + 1}}},
		{"spec.env", Spec{Env: map[string]string{"": "x"}}},
		{"spec.user", Spec{User: &User{UID: math.MaxUint32}}},
		{"spec.user", Spec{User: &User{UID: 1, GID: new(uint32(math.MaxUint32))}}},
		{"spec.lifetime.max_age", Spec{Lifetime: Lifetime{MaxAge: -1}}},
	} {
		if _, err := c.spec.Normalize(); !slices.Equal(fieldsOf(err), []string{c.field}) {
			t.Errorf("want one problem in %s, got %v", c.field, err)
		}
	}
}

func TestEveryProblemIsReportedAtOnceAndNoSecretWithIt(t *testing.T) {
	s := Spec{Name: "!", Broker: "https://user:hunter2@a.test/", Env: map[string]string{"KEY=hunter2": "", "OTHER": "hunter2\x00"}}
	_, err := s.Normalize()
	if got := fieldsOf(err); len(got) != 4 || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("problems in %v: %v", got, err)
	}
}

func TestNormalizeGivesOneSpelling(t *testing.T) {
	s := Spec{
		Workspace: Workspace{Source: "/home/u/w/"},
		Mounts:    []Mount{{Source: "/var/run/x.sock"}},
		Hide:      []string{".env", "/home/u/w/secrets"},
		Layout:    Layout{Outputs: &Place{Target: "/data/out"}, Scratch: &Place{}, Skills: map[string]*Place{"pdf": {}}},
		Network:   Network{Allow: []string{"A.Test.", "https://b.test?query"}},
		Broker:    "Broker.Test:0080",
	}
	notices, err := s.Normalize()
	if err != nil || len(notices) != 1 {
		t.Fatalf("notices %q, error %v; want one notice, about the query", notices, err)
	}
	got := slices.Concat([]string{s.Workspace.Source, s.Workspace.Target, s.Mounts[0].Target}, s.Hide,
		[]string{s.Layout.Scratch.Target, s.Layout.Skills["pdf"].Target, s.Network.Mode.String(), s.Broker}, s.Network.Allow)
	want := "/home/u/w /workspace /run/x.sock /workspace/.env /workspace/secrets /data/scratch /mnt/skills/pdf allowlist broker.test:80 a.test b.test:443"
	if strings.Join(got, " ") != want {
		t.Errorf("got  %s\nwant %s", strings.Join(got, " "), want)
	}
}

func TestNoRuleMeansNoNetwork(t *testing.T) {
	s := Spec{Network: Network{Allow: []string{}, Deny: []string{"a.test"}}}
	if _, err := s.Normalize(); err != nil || s.Network.Request.Mode != policy.None {
		t.Errorf("mode %v, error %v", s.Network.Request.Mode, err)
	}
}

func TestAHostPathIsTranslatedAndNeverRewrittenToTheRoot(t *testing.T) {
	s := Spec{
		Workspace: Workspace{Source: "/home/u/w"},
		Mounts:    []Mount{{Source: "/home/u/w/data", Target: "/data"}, {Source: "/", Target: "/host"}, {Source: "/data", Target: "/other"}},
	}
	if _, err := s.Normalize(); err != nil {
		t.Fatal(err)
	}
	for given, want := range map[string]string{
		"": "/workspace", "src": "/workspace/src", "/workspace/src/": "/workspace/src",
		"/home/u/w": "/workspace", "/home/u/w/src": "/workspace/src", "/home/u/w/data/x": "/data/x",
		"/data/x": "/data/x", "/home/u/work": "/home/u/work", "/tmp": "/tmp",
	} {
		if got := s.Inside(given); got != want {
			t.Errorf("Inside(%q) = %q, want %q", given, got, want)
		}
	}
}

func TestWhatIsExposedOnPurposeIsAWaiver(t *testing.T) {
	s := Spec{Workspace: Workspace{Source: "/w"}, Layout: Layout{Outputs: &Place{}}}
	if _, err := s.Normalize(); err != nil || len(s.Waivers()) != 0 {
		t.Fatalf("a workspace and a private role: waivers %v, error %v", s.Waivers(), err)
	}
	s.Workspace.Git, s.FullFilesystem, s.Mounts, s.Layout.Outputs.Source = GitShared, true, []Mount{{Source: "/a"}}, "/out"
	var fields []string
	for _, w := range s.Waivers() {
		fields = append(fields, w.Field)
	}
	if want := "workspace.git filesystem mounts[0] layout.outputs"; strings.Join(fields, " ") != want {
		t.Errorf("got %v, want %s", fields, want)
	}
}

func TestABadCommandIsRefusedByField(t *testing.T) {
	argv := [][]byte{[]byte("printf"), {}, {0xff}}
	if err := (Command{Argv: argv}).Check("c"); err != nil {
		t.Errorf("empty and non-UTF-8 arguments: %v", err)
	}
	for field, c := range map[string]Command{
		"c.argv":     {},
		"c.argv[1]":  {Argv: [][]byte{[]byte("x"), {0}}},
		"c.env":      {Argv: argv, Env: map[string]string{"A": strings.Repeat("x", MaxEnvBytes)}},
		"c.cwd":      {Argv: argv, Cwd: "\x00"},
		"c.timeout":  {Argv: argv, Timeout: -1},
		"c.terminal": {Argv: argv, Terminal: &TerminalSize{Rows: 1 << 16}},
	} {
		if err := c.Check("c"); !slices.Equal(fieldsOf(err), []string{field}) {
			t.Errorf("want one problem in %s, got %v", field, err)
		}
	}
}
