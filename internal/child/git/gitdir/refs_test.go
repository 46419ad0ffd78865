package gitdir

import (
	"maps"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/gitmsg"
)

func FuzzPackedRefsAreSafeAsPathsAndSurviveRepacking(f *testing.F) {
	id := strings.Repeat("a", 40)
	f.Add("# pack-refs with: peeled\n" + id + " refs/heads/main\n^" + id + "\n" + id + " HEAD\n")
	f.Add(id + " refs/../config\n" + id + " refs/bisect/x\n" + id + " refs/a b\r\n" + id + "\t refs/c")
	f.Fuzz(func(t *testing.T, text string) {
		refs := Unpack(text)
		for name, value := range refs {
			if !filepath.IsLocal(name) || filepath.Clean(name) != name || name[0] == '-' || strings.ContainsAny(name, " \t\r\n\x00") || !gitmsg.IsID(value) {
				t.Errorf("%q = %q", name, value)
			}
		}
		packed, again := refs.Pack()
		if maps.Copy(again, Unpack(packed)); !maps.Equal(again, refs) {
			t.Errorf("%q became %q", refs, again)
		}
	})
}
