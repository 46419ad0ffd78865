package image

import (
	"fmt"
	"log/slog"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestAStoreOfVersion1OpensWhole(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata")); err != nil {
		t.Fatal(err)
	}
	store, err := Open(dir, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	want := Record{
		Digest: "sha256:" + strings.Repeat("ab", 32), Names: []Name{{Name: "a.test/tools:3"}, {Name: "/srv/tools.tar", Stamp: "1:2:3"}},
		Created: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), Bytes: 8192, Entries: 2, Notice: "a file was left out",
	}
	if got := store.of(1000).images[want.Digest]; got == nil || !reflect.DeepEqual(got.Record, want) {
		t.Errorf("got %+v", got)
	}
}

func TestAStoreOfVersion2OpensWholeAndLosesOnlyLayersThatNoImageCanHave(t *testing.T) {
	used, unused := strings.Repeat("11", 32), strings.Repeat("22", 32)
	want := Record{
		Digest: "sha256:" + strings.Repeat("cd", 32), Names: []Name{{Name: "a.test/tools:4"}}, Created: time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC),
		Bytes: 8192, Entries: 2, Layers: []Layer{{ID: used, Bytes: 8192, Entries: 2, CopiedBytes: 4096, LostXattrs: 1}},
		Config: Config{Env: []string{"A=b"}, WorkingDir: "/app", Labels: map[string]string{"cordon.note": "kept"}}, Plain: true,
	}
	dir, damaged := t.TempDir(), strings.Repeat("ef", 32)
	must(t, os.CopyFS(dir, os.DirFS("testdata")), os.Mkdir(dir+"/v2/1000/"+damaged, 0o700))
	open := func(layers ...string) *Store {
		t.Helper()
		store, err := Open(dir, slog.New(slog.DiscardHandler))
		must(t, err)
		entries, err := os.ReadDir(store.layerPath(1000, ""))
		if must(t, err); !slices.EqualFunc(entries, layers, func(e os.DirEntry, id string) bool { return e.Name() == id }) {
			t.Errorf("the layers are %v; want %v", entries, layers)
		}
		return store
	}
	// The other layer may be the damaged image's.
	if _, err := open(used, unused).Hold(1000, "sha256:"+damaged).MountStored(true); !strings.Contains(fmt.Sprint(err), "damaged") {
		t.Errorf("mounting an image that has no record: %v", err)
	}
	must(t, os.Remove(dir+"/v2/1000/"+damaged))
	if got := open(used).Hold(1000, want.Digest); got == nil || !reflect.DeepEqual(got.Record, want) {
		t.Errorf("got %+v", got)
	}
}
