package disk

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/cordon/cordon/test/testenv"
)

// Each mount may find the image on no device, on one, or on one that is letting go of it.
func TestMountsThatComeAndGoTogetherAreOfOneFilesystem(t *testing.T) {
	testenv.RequireRoot(t)
	const workers, rounds = 4, 25
	dir, limits := filepath.Join(t.TempDir(), "work"), Limits{Size: 32 << 20}
	var pool Pool
	if err := errors.Join(os.Mkdir(dir, 0o700), pool.Allot(dir, 1, limits), pool.Keep(dir)); err != nil {
		t.Fatal(err)
	}
	var running sync.WaitGroup
	for worker := range workers {
		running.Go(func() {
			for round := range rounds {
				if err := With(dir, func(files string) error { return os.Mkdir(fmt.Sprint(files, "/", worker, "-", round), 0o700) }); err != nil {
					t.Error(err)
				}
			}
		})
	}
	running.Wait()
	if err := pool.Keep(dir); err != nil {
		t.Fatal(err)
	}
	if out, err := exec.Command(testenv.RequireTool(t, "e2fsck"), "-fn", imagePath(dir)).CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, out)
	}
	if err := Enter(dir, func() error {
		if made, err := os.ReadDir("."); err != nil || len(made) != workers*rounds {
			return errors.Join(err, fmt.Errorf("%d directories are there", len(made)))
		}
		return nil
	}); err != nil {
		t.Error(err)
	}
}
