package harness

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// Bind mounts source on target, read-only, until the test ends. Use it to put an
// installed program in a user's home without copying. The mount exists only in the
// world's mount namespace.
func Bind(t testing.TB, owner User, source, target string) {
	t.Helper()
	info, err := os.Stat(source)
	Check(t, err)
	if info.IsDir() {
		Mkdir(t, owner, target)
	} else {
		WriteFile(t, owner, target, "")
	}
	Check(t, unix.Mount(source, target, "", unix.MS_BIND, ""))
	t.Cleanup(func() { Check(t, unix.Unmount(target, unix.MNT_DETACH)) })
	Check(t, unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
}

// Symlink makes a symbolic link and its missing directories, and gives them to owner.
func Symlink(t testing.TB, owner User, target, path string) {
	t.Helper()
	Mkdir(t, owner, filepath.Dir(path))
	Check(t, os.Symlink(target, path))
	Check(t, os.Lchown(path, int(owner.UID), int(owner.GID)))
}

// AtHome gives the caller a home directory, and a PATH of supctl, the given
// directories in that home, and the system's.
func (c Caller) AtHome(home string, dirs ...string) Caller {
	c.t.Helper()
	path := c.binDir()
	for _, dir := range dirs {
		path += ":" + filepath.Join(home, dir)
	}
	return c.Env("HOME="+home, "PATH="+path+":/usr/bin:/bin")
}

// Build compiles the module's program in dir, and returns a path from which every user
// can run it.
func Build(t testing.TB, dir string) string {
	t.Helper()
	program := filepath.Join(TempDir(t, Root), filepath.Base(dir))
	cmd := exec.Command("go", "build", "-buildvcs=false", "-o", program, module+"/"+dir)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOPROXY=off")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", dir, err, out)
	}
	return program
}
