package unpack

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/cordon/cordon/internal/model/unpackmsg"
)

func TestNoLayerTouchesAnythingOutsideItsTree(t *testing.T) { rapid.Check(t, layersStayInside(t)) }

func FuzzNoLayerTouchesAnythingOutsideItsTree(f *testing.F) {
	f.Add(bytes.Repeat([]byte("a seed is a run of choices."), 256))
	f.Fuzz(rapid.MakeFuzz(layersStayInside(f)))
}

// Unlike the helper, this test has no mount around the tree to stop what gets past the code.
func layersStayInside(t testing.TB) func(*rapid.T) {
	outer := t.TempDir()
	victim := filepath.Join(outer, "victim")
	if err := os.WriteFile(victim, []byte("intact"), 0o600); err != nil {
		t.Fatal(err)
	}
	parts := rapid.SampledFrom([]string{"a", "b", "..", "", outer, "victim", ".wh.a", ".wh.victim", opaqueMarker})
	paths := rapid.Map(rapid.SliceOfN(parts, 1, 3), func(p []string) string { return strings.TrimRight(strings.Join(p, "/"), "/") })
	kinds := rapid.SampledFrom([]byte{tar.TypeReg, tar.TypeDir, tar.TypeSymlink, tar.TypeLink, tar.TypeChar})
	return func(t *rapid.T) {
		must := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
		}
		dir := filepath.Join(outer, "tree")
		must(os.Mkdir(dir, 0o700))
		defer os.RemoveAll(dir)
		root, err := os.OpenRoot(dir)
		must(err)
		defer root.Close()
		out := newTree(root, unpackmsg.Limits{Bytes: 1 << 30, Entries: 1 << 20}, 1<<30)
		for range 12 {
			var layer bytes.Buffer
			w := tar.NewWriter(&layer)
			for range 2 {
				must(w.WriteHeader(&tar.Header{Typeflag: kinds.Draw(t, "kind"), Name: paths.Draw(t, "name"), Linkname: paths.Draw(t, "link"), Mode: 0o6777}))
			}
			must(w.Close())
			// Many such layers are refused. What matters is what they did first.
			_ = applyLayer(out, &layer)
		}
		entries, err := os.ReadDir(outer)
		must(err)
		info, err := os.Stat(victim)
		must(err)
		if len(entries) != 2 || info.Mode() != 0o600 || info.Size() != int64(len("intact")) {
			t.Fatalf("beside the tree are %v, and the victim is %v of %d bytes", entries, info.Mode(), info.Size())
		}
		must(filepath.Walk(dir, func(name string, made os.FileInfo, err error) error {
			if err == nil && (os.SameFile(made, info) || made.Mode()&(os.ModeSetuid|os.ModeSetgid|os.ModeDevice) != 0) {
				t.Fatalf("%s is the victim, or has the mode %v", name, made.Mode())
			}
			return err
		}))
	}
}
