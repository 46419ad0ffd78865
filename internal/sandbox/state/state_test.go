package state_test

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/sandbox/state"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// The sample is never to be changed: a later format gets a sample of its own.
func TestFormat1StillOpens(t *testing.T) {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS("testdata/1")))
	store, err := state.Open(dir)
	check(t, err)
	records, aside, err := store.Load()
	check(t, err)
	want := state.Record{
		Version: 1, ID: "0123456789abcdef", Name: "dev", Labels: map[string]string{"team": "docs"}, OwnerUID: 1000,
		Created: time.Date(2026, 1, 2, 3, 4, 5, 6, time.UTC), BootID: "00000000-0000-4000-8000-000000000000",
		Workspace: "/srv/project", PrivateGit: true, CopyOnWrite: true,
	}
	if got := records[want.ID]; !reflect.DeepEqual(got, want) || len(aside) > 0 || !store.Rebooted(got) {
		t.Errorf("got %+v, and set aside %v", records, aside)
	}
	group, err := store.Cgroup()
	if want := (state.Cgroup{
		Unified: "/sys/fs/cgroup/unified/cordon-1", Memory: "/sys/fs/cgroup/memory/cordon-1", Pids: "/sys/fs/cgroup/pids/cordon-1", CPU: "/sys/fs/cgroup/cpu/cordon-1",
	}); group != want {
		t.Errorf("the cgroup is %+v: %v", group, err)
	}
}

func TestUnreadableRecordIsSetAsideOnceAndCostsNoOther(t *testing.T) {
	const created = `"create_time":"2026-01-02T03:04:05Z"`
	for name, text := range map[string]string{
		"empty":        "",
		"cut short":    `{"version":1,"id":"bad","own`,
		"zeros":        "\x00\x00\x00\x00",
		"null":         "null",
		"another's":    `{"version":1,"id":"good",` + created + `}`,
		"no version":   `{"id":"bad",` + created + `}`,
		"a wrong type": `{"version":1,"id":"bad","owner_uid":-1,` + created + `}`,
		"later":        `{"version":2,"id":["bad"]}`,
	} {
		t.Run(name, func(t *testing.T) {
			store, err := state.Open(t.TempDir())
			check(t, err)
			check(t, store.Write(state.Record{ID: "good", Created: time.Now()}))
			check(t, os.WriteFile(filepath.Join(store.Dir(), "bad.json"), []byte(text), 0o600))
			check(t, os.WriteFile(filepath.Join(store.Dir(), "half.json.new"), []byte("{"), 0o600))

			records, aside, err := store.Load()
			if check(t, err); len(records) != 1 || store.Rebooted(records["good"]) || len(aside) != 1 {
				t.Fatalf("got %v, and set aside %v", records, aside)
			}
			if kept, err := os.ReadFile(aside[0].Path); err != nil || string(kept) != text || errors.Is(aside[0].Err, state.ErrVersion) != (name == "later") {
				t.Errorf("%+v holds %q: %v", aside[0], kept, err)
			}
			if _, aside, _ := store.Load(); len(aside) > 0 {
				t.Errorf("reported again: %v", aside)
			}
		})
	}
}
