package hostwatch

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func write(name, text string) error { return os.WriteFile(name, []byte(text), 0o644) }

// watchIn returns a watch on some settings files in a new working directory, and counts its lists.
func watchIn(t *testing.T) (w *fileWatch, lists *int) {
	t.Helper()
	top := t.TempDir()
	t.Chdir(top)
	must(t, os.MkdirAll("etc/conf.d", 0o755), os.Mkdir("elsewhere", 0o755), os.Mkdir("store", 0o755), write("etc/rc", "one"),
		write("store/real", "one"), os.Symlink("../store/real", "etc/linked"), os.Symlink("../elsewhere/later", "etc/dangling"),
		os.Symlink("../elsewhere/dir", "etc/linked.d"))
	lists = new(int)
	return &fileWatch{list: func() (files, dirs []string) {
		*lists++
		for _, name := range []string{"rc", "absent", "linked", "dangling", "deep/down/rc"} {
			files = append(files, top+"/etc/"+name)
		}
		dirs = []string{top + "/etc/conf.d/", top + "/etc/linked.d/"}
		for _, dir := range dirs {
			found, _ := filepath.Glob(dir + "*")
			files = append(files, found...)
		}
		return files, dirs
	}}, lists
}

// awaitNextTick waits until a change gives a file a later time than all earlier ones.
func awaitNextTick(t *testing.T) {
	t.Helper()
	probe := filepath.Join(t.TempDir(), "probe")
	must(t, write(probe, ""))
	for first := stampOf(probe); stampOf(probe) == first; {
		must(t, os.Chmod(probe, 0o644))
	}
}

func TestEveryChangeToAWatchedFileChangesTheDescription(t *testing.T) {
	for name, change := range map[string]func() error{
		"an edit of the same size":    func() error { return write("etc/rc", "two") },
		"a removal":                   func() error { return os.Remove("etc/rc") },
		"a change of mode":            func() error { return os.Chmod("etc/rc", 0o600) },
		"a new file":                  func() error { return write("etc/absent", "") },
		"a new file in a listed one":  func() error { return write("etc/conf.d/new", "") },
		"a new file in new parents":   func() error { return errors.Join(os.MkdirAll("etc/deep/down", 0o755), write("etc/deep/down/rc", "")) },
		"an edit of a link's target":  func() error { return write("store/real", "two") },
		"a dangling link's target":    func() error { return write("elsewhere/later", "") },
		"a dangling link's directory": func() error { return errors.Join(os.Mkdir("elsewhere/dir", 0o755), write("elsewhere/dir/new", "")) },
	} {
		t.Run(name, func(t *testing.T) {
			w, lists := watchIn(t)
			awaitNextTick(t)
			later := time.Now().Add(time.Hour)
			w.describe(later)
			before := w.describe(later)
			if w.describe(later) != before || *lists != 2 {
				t.Fatalf("with no change, three calls made %d lists", *lists)
			}
			must(t, change())
			if w.describe(later) == before {
				t.Errorf("the description is still\n%s", before)
			}
		})
	}
}

func TestTheTimesOfRecentChangesAreNotReliedOn(t *testing.T) {
	now := time.Now()
	w, lists := watchIn(t)
	for range 4 {
		w.describe(now)
	}
	if *lists != 4 {
		t.Errorf("four calls made %d lists", *lists)
	}
}

func TestAnUnrelatedFileLeavesTheDescriptionAlone(t *testing.T) {
	w, _ := watchIn(t)
	before := w.describe(time.Now())
	must(t, write("etc/unrelated", ""))
	if after := w.describe(time.Now()); after != before {
		t.Errorf("%s\nhas become\n%s", before, after)
	}
}
