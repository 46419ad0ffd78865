package project

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cordon/cordon/internal/cli/specfile"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheProjectIsTheNearestRepositoryBelowTheHome(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HOME", home)
	for _, dir := range []string{".git", "notes/2026", "app/.git", "app/src/deep", "app/lib/.git", "app/lib/x"} {
		check(t, os.MkdirAll(filepath.Join(home, dir), 0o700))
	}
	check(t, os.Symlink("app/src", home+"/link"))
	for dir, want := range map[string]string{"notes/2026": "notes/2026", "app/src/deep": "app", "app/lib/x": "app/lib", "link": "app"} {
		if p, err := Around(filepath.Join(home, dir)); err != nil || p.Root != filepath.Join(home, want) {
			t.Errorf("%s: got %v, %v; want %s", dir, p, err, want)
		}
	}
}

func TestEachProjectHasAKeyOfItsOwnThatCanNameAVolume(t *testing.T) {
	var keys []string
	for _, root := range []string{"/a/app", "/b/app", "/a/.my app", "/a/日本語", "/a/" + strings.Repeat("x", 200)} {
		key := Project{Root: root}.Key()
		if slices.Contains(keys, key) || !regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9-]{0,32}$`).MatchString(key) {
			t.Errorf("%s has the key %q", root, key)
		}
		keys = append(keys, key)
	}
}

func TestASavedRuleJoinsWhatTheFileHas(t *testing.T) {
	for text, want := range map[string][]string{
		"# mine\n":                                    {"*.b.test:443"},
		"# mine\nnetwork:\n":                          {"*.b.test:443"},
		"# mine\nnetwork: {allow: a.test}\n":          {"a.test", "*.b.test:443"},
		"# mine\nenv: {A: b}\nnetwork:\n  allow:\n":   {"*.b.test:443"},
		"network: {allow: ['*.b.test:443']} # mine\n": {"*.b.test:443"},
	} {
		got, err := withRule([]byte(text), "*.b.test:443")
		check(t, err)
		spec, err := specfile.Parse(got, "/")
		if err != nil || !slices.Equal(spec.GetNetwork().GetAllow(), want) || !strings.Contains(string(got), "# mine") {
			t.Errorf("%q became %q: %v", text, got, err)
		}
	}
}

func TestARuleIsSavedInAFileThatHasOnlyComments(t *testing.T) {
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	p := Project{Root: t.TempDir()}
	path, err := p.OwnFile()
	check(t, errors.Join(err, p.Allow("a.test"), os.WriteFile(path, []byte("# none\n"), 0o600), p.Allow("b.test")))
	if file, err := specfile.LoadFile(path); err != nil || !slices.Equal(file.Spec.GetNetwork().GetAllow(), []string{"b.test"}) {
		t.Errorf("got %v, %v", file.Spec, err)
	}
}

func TestRulesThatAreSavedAtOnceAreAllKept(t *testing.T) {
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	p, rules := Project{Root: t.TempDir()}, []string{"a.test", "b.test", "c.test", "d.test"}
	errs := make([]error, len(rules))
	var group sync.WaitGroup
	for i, rule := range rules {
		group.Go(func() { errs[i] = p.Allow(rule) })
	}
	group.Wait()
	check(t, errors.Join(errs...))
	path, err := p.OwnFile()
	check(t, err)
	file, err := specfile.LoadFile(path)
	check(t, err)
	if got := slices.Sorted(slices.Values(file.Spec.GetNetwork().GetAllow())); !slices.Equal(got, rules) {
		t.Errorf("got %q", got)
	}

	t.Setenv("XDG_CONFIG_HOME", p.Root+"/config")
	if err := p.Allow("a.test"); err == nil || !strings.Contains(err.Error(), "where the sandbox can write") {
		t.Errorf("settings inside the project: %v", err)
	}
}
