package changes

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const sample, baseFile = "testdata/0123456789abcdef", "base.jsonl"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// baseOf loads a base from text, as of since.
func baseOf(t *testing.T, text []byte, since time.Time) *base {
	t.Helper()
	path := filepath.Join(t.TempDir(), baseFile)
	check(t, os.WriteFile(path, text, 0o600))
	file, err := os.OpenFile(path, os.O_RDWR|os.O_APPEND, 0)
	check(t, err)
	t.Cleanup(func() { _ = file.Close() })
	b, err := loadBase(file, since, nil)
	check(t, err)
	return b
}

func TestBaseOfVersion1StaysReadableAfterATornWrite(t *testing.T) {
	text, err := os.ReadFile(filepath.Join(sample, baseFile))
	check(t, err)
	b := baseOf(t, append(text, `{"path":"eA==","agr`...), time.Now())
	check(t, b.add(agreement("later", state{Mode: unix.S_IFDIR | 0o700})))
	text, err = os.ReadFile(b.file.Name())
	check(t, err)

	b = baseOf(t, text, time.Now())
	for path, want := range map[string]state{
		"":      {Mode: unix.S_IFDIR | 0o755},
		"src/a": {Mode: unix.S_IFREG | 0o644, Size: 2, Sum: "87428fc522803d31065e7bce3cf03fe475096631e5e07bbd7a0fde60c4cf25c7"},
		"old":   {},
		"later": {Mode: unix.S_IFDIR | 0o700},
	} {
		if got, known := b.stateOf(path); !known || got != want {
			t.Errorf("%q is %+v (known: %v), want %+v", path, got, known, want)
		}
	}
	if top := b.listings[""]; top.Inode != 4242 || !top.history().names["src"] || !top.history().names["old"] {
		t.Errorf("the top directory is %+v", top)
	}
}
