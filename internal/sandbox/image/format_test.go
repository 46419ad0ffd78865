package image

import (
	"log/slog"
	"os"
	"reflect"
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
