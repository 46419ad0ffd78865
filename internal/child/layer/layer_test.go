package layer

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/cordon/cordon/internal/model/unpackmsg"
)

func must(t *rapid.T, errs ...error) {
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// stack is an image that is written without privilege, in a directory of its own.
type stack struct {
	dir string
	// layers are topmost first.
	layers []*os.Root
}

func (s *stack) addLayer(t *rapid.T) {
	dir := filepath.Join(s.dir, fmt.Sprint(len(s.layers)))
	must(t, os.MkdirAll(filepath.Join(dir, unpackmsg.FilesDir), 0o700), os.Mkdir(filepath.Join(dir, unpackmsg.DevicesDir), 0o700))
	root, err := os.OpenRoot(dir)
	must(t, err)
	t.Cleanup(func() { must(t, root.Close(), os.RemoveAll(s.dir)) })
	s.layers = slices.Insert(s.layers, 0, root)
}

func (s *stack) apply(stream []byte) error {
	_, err := write(unpackmsg.WriterJob{Limits: unpackmsg.Limits{Bytes: 1 << 30, Entries: 1 << 20}, Room: 1 << 30}, bytes.NewReader(stream), s.layers)
	return err
}

// view describes each entry that shows in the layers together.
func (s *stack) view(t *rapid.T) map[string]string {
	var merged lower
	for _, layer := range s.layers {
		root, err := layer.OpenRoot(unpackmsg.FilesDir)
		must(t, err)
		defer root.Close()
		merged.layers = append(merged.layers, root)
	}
	seen := map[string]string{}
	for dirs := []string{"."}; len(dirs) > 0; dirs = dirs[1:] {
		names, err := merged.names(dirs[0])
		must(t, err)
		for _, name := range names {
			name = path.Join(dirs[0], name)
			info, layer, err := merged.lstat(name)
			if errors.Is(err, fs.ErrNotExist) {
				continue
			}
			must(t, err)
			switch seen[name] = info.Mode().String(); {
			case info.IsDir():
				dirs = append(dirs, name)
			case info.Mode().Type() == fs.ModeSymlink:
				target, _ := layer.Readlink(name)
				seen[name] += target
			default:
				seen[name] += fmt.Sprint(info.ModTime())
			}
		}
	}
	return seen
}

// streams generates short tar streams whose paths are made of parts.
func streams(parts ...string) *rapid.Generator[[]byte] {
	paths := rapid.Map(rapid.SliceOfN(rapid.SampledFrom(parts), 1, 3), func(p []string) string { return strings.TrimRight(strings.Join(p, "/"), "/") })
	kinds := rapid.SampledFrom([]byte{tar.TypeReg, tar.TypeDir, tar.TypeSymlink, tar.TypeFifo, tar.TypeLink, tar.TypeChar})
	return rapid.Custom(func(t *rapid.T) []byte {
		var stream bytes.Buffer
		w := tar.NewWriter(&stream)
		for range 2 {
			must(t, w.WriteHeader(&tar.Header{
				Typeflag: kinds.Draw(t, "kind"), Name: paths.Draw(t, "name"), Linkname: paths.Draw(t, "link"), Mode: 0o6700 | rapid.Int64Range(0, 0o77).Draw(t, "mode"),
			}))
		}
		must(t, w.Close())
		return stream.Bytes()
	})
}

func TestStackedLayersShowWhatOneDirectoryWould(t *testing.T) {
	outer, generated := t.TempDir(), streams("a", "b", "a", "b", "", ".wh.a", opaqueMarker)
	rapid.Check(t, func(t *rapid.T) {
		stacked, flat := &stack{dir: outer + "/stacked"}, &stack{dir: outer + "/flat"}
		flat.addLayer(t)
		for range 8 {
			stream := generated.Draw(t, "stream")
			stacked.addLayer(t)
			stackedErr, flatErr := stacked.apply(stream), flat.apply(stream)
			got, want := stacked.view(t), flat.view(t)
			if stackedErr != nil && flatErr != nil {
				return
			}
			if stackedErr != nil || flatErr != nil || !maps.Equal(got, want) {
				t.Fatalf("the layers show %v (%v), and one directory %v (%v)", got, stackedErr, want, flatErr)
			}
		}
	})
}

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
	generated := streams("a", "b", "..", "", outer, "victim", ".wh.a", ".wh.victim", opaqueMarker)
	return func(t *rapid.T) {
		s := &stack{dir: filepath.Join(outer, "tree")}
		for n := range 12 {
			if n%4 == 0 {
				s.addLayer(t)
			}
			// Many such streams are refused. What matters is what they did first.
			_ = s.apply(generated.Draw(t, "stream"))
		}
		entries, err := os.ReadDir(outer)
		must(t, err)
		info, err := os.Stat(victim)
		must(t, err)
		if len(entries) != 2 || info.Mode() != 0o600 || info.Size() != int64(len("intact")) {
			t.Fatalf("beside the tree are %v, and the victim is %v of %d bytes", entries, info.Mode(), info.Size())
		}
		must(t, filepath.Walk(s.dir, func(name string, made os.FileInfo, err error) error {
			if err == nil && (os.SameFile(made, info) || made.Mode()&(os.ModeSetuid|os.ModeSetgid) != 0) {
				t.Fatalf("%s is the victim, or has the mode %v", name, made.Mode())
			}
			return err
		}))
	}
}
