package ext4

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/testenv"
)

func TestE2fsckFindsNoFaultAtAnySize(t *testing.T) {
	fsck := testenv.RequireTool(t, "e2fsck")
	const group = groupBlocks * BlockSize
	for _, size := range []int64{MinSize, MinSize + 5000, 100 << 20, group, group + BlockSize, 3*group - BlockSize, 16 << 30, 129 * group, MaxSize} {
		image, err := os.Create(filepath.Join(t.TempDir(), "image"))
		if err != nil {
			t.Fatal(err)
		}
		defer image.Close()
		if err := image.Truncate(size); err != nil {
			t.Fatal(err)
		}
		if err := Format(image, size); err != nil {
			t.Fatal(err)
		}
		// It exits with 0 after some complaints, each of which ends in a question.
		if out, err := exec.Command(fsck, "-fn", image.Name()).CombinedOutput(); err != nil || strings.Contains(string(out), "?") {
			t.Errorf("%d bytes: %v\n%.2000s", size, err, out)
		}
	}
}

func TestSizeOutOfBoundsIsRefused(t *testing.T) {
	for _, size := range []int64{0, MinSize - 1, MaxSize + 1} {
		if Format(nil, size) == nil {
			t.Errorf("%d bytes were accepted", size)
		}
	}
}
