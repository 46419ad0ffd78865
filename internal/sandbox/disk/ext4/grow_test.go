package ext4

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/testenv"
)

// interrupted is an image whose writes fail after some have been made.
type interrupted struct {
	*os.File
	writes int
}

func (i *interrupted) WriteAt(data []byte, offset int64) (int, error) {
	if i.writes--; i.writes < 0 {
		return 0, errors.New("interrupted")
	}
	return i.File.WriteAt(data, offset)
}

func TestE2fsckFindsNoFaultAfterAnyGrowthHoweverOftenItIsInterrupted(t *testing.T) {
	fsck := testenv.RequireTool(t, "e2fsck")
	for _, sizes := range [][]int64{
		{MinSize, MinSize, 100 << 20, GroupSize, GroupSize + MinSize, 2 * GroupSize, 1 << 30},
		{GroupSize, 127*GroupSize + MinSize, 128 * GroupSize, 128*GroupSize + MinSize, 130 * GroupSize, 300 * GroupSize},
		{GroupSize, 64 << 30},
	} {
		image, err := os.Create(filepath.Join(t.TempDir(), "image"))
		if err != nil {
			t.Fatal(err)
		}
		defer image.Close()
		if err := errors.Join(image.Truncate(sizes[0]), Format(image, sizes[0])); err != nil {
			t.Fatal(err)
		}
		for _, size := range sizes[1:] {
			if err := image.Truncate(size); err != nil {
				t.Fatal(err)
			}
			for writes := range 4 {
				_ = Grow(&interrupted{image, writes}, size)
			}
			if err := Grow(image, size); err != nil {
				t.Fatal(err)
			}
			if out, err := exec.Command(fsck, "-fn", image.Name()).CombinedOutput(); err != nil || strings.Contains(string(out), "?") {
				t.Fatalf("%d bytes: %v\n%.2000s", size, err, out)
			}
			if free, _, err := Free(image); err != nil || free > size || free < size/25*24-5<<20 {
				t.Errorf("%d of %d bytes are free: %v", free, size, err)
			}
		}
	}
}

func TestFitLeavesNoGroupThatIsTooSmall(t *testing.T) {
	for size, want := range map[int64]int64{MinSize - 1: 0, MinSize + 1: MinSize, GroupSize + MinSize - 1: GroupSize, GroupSize + MinSize: GroupSize + MinSize} {
		if got := Fit(size); got != want {
			t.Errorf("Fit(%d) = %d, want %d", size, got, want)
		}
	}
}
