package sparse

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestFileHoldsWhatWasWrittenHoweverItWasCut(t *testing.T) {
	path := filepath.Join(t.TempDir(), "f")
	rapid.Check(t, func(t *rapid.T) {
		var want []byte
		for _, length := range rapid.SliceOfN(rapid.IntRange(0, 3*blockSize), 0, 6).Draw(t, "runs") {
			want = append(want, bytes.Repeat([]byte{rapid.ByteMax(1).Draw(t, "byte")}, length)...)
		}
		file, err := os.Create(path)
		if err != nil {
			t.Fatal(err)
		}
		w := NewWriter(file)
		for piece := range slices.Chunk(want, rapid.IntRange(100, 4*blockSize).Draw(t, "piece")) {
			if n, err := w.Write(piece); n != len(piece) || err != nil {
				t.Fatalf("wrote %d of %d bytes: %v", n, len(piece), err)
			}
		}
		if err := errors.Join(w.Finish(), file.Close()); err != nil {
			t.Fatal(err)
		}
		if got, err := os.ReadFile(path); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("the file has %d bytes that differ from the %d written (%v)", len(got), len(want), err)
		}
	})
}
