package keys

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

var identity = "    id: 0123456789abcdef\n    hash: " + hashOf("secret") + "\n"

func TestAKeyHasTheDefaultsThatItDoesNotReplace(t *testing.T) {
	keys, err := parse([]byte(`version: 1
keys:
  team:
` + identity + `    memory: 1GiB
    templates: {own: {snapshot: ready}}
defaults:
  memory: 2GiB
  max_timeout: 1h
  network: [a.test]
  templates: {shared: {image: a.test/b}}
`))
	if err != nil {
		t.Fatal(err)
	}
	key := keys[0]
	if key.Memory != 1<<30 || key.MaxTimeout != time.Hour || key.Sandboxes != 1000 || len(key.Templates) != 2 || key.Network.String() != "[a.test]" {
		t.Errorf("got %+v", key)
	}
}

func TestABadFileIsRefusedWithItsCause(t *testing.T) {
	team := "version: 1\nkeys:\n  team:\n" + identity
	for text, says := range map[string]string{
		"":                                       "version: 1",
		"version: 2":                             "version: 1",
		team + "    sandboxs: 3":                 "sandboxes",
		team + "    memory: 512":                 "need a unit",
		team + "    rate: 0":                     "above zero",
		team + "    isolation: vm":               "neither native nor gvisor",
		team + "    network:\n    # - a.test":    "network has no value",
		team + "defaults:\n  network:\n":         "network has no value",
		team + "    network: [10.0.0.0/8]":       "not public",
		team + "    network: ['localhost:80']":   "not public",
		team + "    templates: {a: {}}":          "either an image or a snapshot",
		team + "  copy:\n" + identity:            "the id or the hash of team",
		"version: 1\nkeys: {team: {hash: e2b_}}": "keys add",
	} {
		if _, err := parse([]byte(text)); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%q: got %v, want %q", text, err, says)
		}
	}
	if _, err := parse([]byte(team)); err != nil {
		t.Error(err)
	}
}

func TestEditsKeepCommentsModeLinksAndEachOther(t *testing.T) {
	file, link := filepath.Join(t.TempDir(), "keys.yaml"), filepath.Join(t.TempDir(), "link")
	text := "# ours\nversion: 1\nkeys:\n  team: # the first\n" + identity + "    memory: 1GiB # enough\n"
	for _, err := range []error{os.WriteFile(file, []byte(text), 0o600), os.Chmod(file, 0o640), os.Symlink(file, link)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	var adding sync.WaitGroup
	for i := range 8 {
		adding.Go(func() {
			if _, err := Add(link, fmt.Sprint(i)); err != nil {
				t.Error(err)
			}
		})
	}
	adding.Wait()
	if _, err := Add(link, "team"); err == nil {
		t.Error("a name was taken twice")
	}
	if keys, err := Load(file); len(keys) != 9 {
		t.Fatalf("got %d keys, %v", len(keys), err)
	}
	for i := range 8 {
		if _, err := Remove(link, fmt.Sprint(i)); err != nil {
			t.Error(err)
		}
	}
	after, _ := os.ReadFile(file)
	if info, _ := os.Stat(file); string(after) != text || info.Mode() != 0o640 {
		t.Errorf("the file is now %v:\n%s", info.Mode(), after)
	}
}
