package rootfs

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/mounts"
	"github.com/cordon/cordon/internal/process/osthread"
	"github.com/cordon/cordon/test/testenv"
)

// inNewNamespaces runs fn on a thread whose root, mounts and host name are its own.
func inNewNamespaces(fn func() error) error {
	return osthread.Do(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWUTS); err != nil {
			return err
		}
		return fn()
	})
}

// hostTree makes a directory that holds the file "name" and the link "link", and adds its mount to files.
func hostTree(t *testing.T, files *ipc.Files, name string) ipc.FD {
	t.Helper()
	dir := t.TempDir()
	must(t, os.Chmod(dir, 0o755), os.WriteFile(dir+"/name", []byte(name), 0o644), os.Symlink("/etc", dir+"/link"))
	tree, err := mounts.Clone(unix.AT_FDCWD, dir, mounts.Restrictions(true))
	must(t, err)
	t.Cleanup(func() { _ = tree.Close() })
	return files.Add(tree)
}

func TestBuildAndAFinishedBaseGiveThePlannedRoot(t *testing.T) {
	testenv.RequireRoot(t)
	for name, build := range map[string]func(rootplan.Plan, ipc.Files) error{
		"Build": Build,
		"Finish": func(plan rootplan.Plan, files ipc.Files) error {
			base, err := NewBase(rootplan.Plan{Hostname: plan.Hostname, Resolver: plan.Resolver})
			if err != nil {
				return err
			}
			return base.Finish(plan, files)
		},
	} {
		var files ipc.Files
		// The trees are sent in another order than they are mounted.
		second, first := hostTree(t, &files, "second"), hostTree(t, &files, "first")
		plan := testPlan()
		plan.Account.HomeFiles = map[string]string{".config/rc": "rc"}
		plan.Mounts = []rootplan.Mount{
			{Kind: rootplan.Grant, Target: "/a", Tree: first},
			{Kind: rootplan.Grant, Target: "/b", Tree: second},
			{Kind: rootplan.Grant, Target: "/c", Tree: hostTree(t, &files, "secret")},
			{Kind: rootplan.Protect, Target: "/b/name"},
			{Kind: rootplan.Hide, Target: "/c/name"},
		}
		hostOnly, users := t.TempDir(), etcFiles(plan, readSystemAccounts(plan))["passwd"]
		must(t, inNewNamespaces(func() error {
			if err := build(plan, files); err != nil {
				return err
			}
			for file, want := range map[string]string{
				"/a/name": "first", "/b/name": "second", "/c/name": "", "/home/ada/.config/rc": "rc",
				"/etc/passwd": users, "/etc/shadow": "", "/proc/sys/kernel/hostname": "box\n",
			} {
				if got, err := os.ReadFile(file); string(got) != want || err != nil {
					t.Errorf("%s: %s is %q, %v; want %q", name, file, got, err, want)
				}
			}
			for file, want := range map[string]error{"/a/name": nil, "/b/name": unix.EROFS, "/usr": unix.EROFS, "/etc": unix.EROFS, hostOnly: unix.ENOENT} {
				if err := unix.Access(file, unix.W_OK); !errors.Is(err, want) {
					t.Errorf("%s: the right to write %s: %v, want %v", name, file, err, want)
				}
			}
			return nil
		}))
	}
}

func TestABadTargetIsBlamedOnItsField(t *testing.T) {
	testenv.RequireRoot(t)
	for problem, m := range map[string]rootplan.Mount{
		"is a symbolic link":                {Kind: rootplan.Tmpfs, Target: "/a/link/x", Size: 1 << 20},
		"would have to be made on the host": {Kind: rootplan.Tmpfs, Target: "/a/absent", Size: 1 << 20},
		"is not a directory":                {Kind: rootplan.Tmpfs, Target: "/a/name", Size: 1 << 20},
		"only what exists can be covered":   {Kind: rootplan.Hide, Target: "/a/absent"},
		"is taken by a part of the host":    {Kind: rootplan.Private, Target: "/usr"},
	} {
		var files ipc.Files
		plan := testPlan()
		m.Field = "spec.x"
		plan.Mounts = []rootplan.Mount{{Kind: rootplan.Grant, Target: "/a", Tree: hostTree(t, &files, "")}, m}
		err := inNewNamespaces(func() error { return Build(plan, files) })
		if target, ok := errors.AsType[*rootplan.TargetError](err); !ok || target.Field != m.Field || !strings.Contains(target.Problem, problem) {
			t.Errorf("%s: got %v, want %q", m.Target, err, problem)
		}
	}
}

func TestAPlanThatNamesAnUnsentTreeIsRefused(t *testing.T) {
	testenv.RequireRoot(t)
	plan := testPlan()
	plan.Image, plan.Layers = &rootplan.Image{}, []descriptor.FD{1}
	if err := inNewNamespaces(func() error { return Build(plan, nil) }); !errors.Is(err, errNoTree) {
		t.Errorf("an image: %v", err)
	}
	if err := (attacher{}).grant(rootplan.Mount{Target: "/a"}, nil); !errors.Is(err, errNoTree) {
		t.Errorf("a mount: %v", err)
	}
}
