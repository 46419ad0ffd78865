package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func startup() measurement {
	return measurement{
		name:   "startup",
		about:  "make a sandbox, run true in it, and remove it",
		rounds: 200,
		prepare: func(t testing.TB) []contender {
			s := harness.Start(t)
			root := s.As(harness.Root)
			supctl, runc, bwrap := harness.Binary(t, "supctl"), testenv.RequireTool(t, "runc"), testenv.RequireTool(t, "bwrap")
			bundle := runcBundle(t)
			return []contender{
				program("supctl run --allow a.test", func() *exec.Cmd {
					return s.Command(supctl, "run", "--allow", "a.test", "--", "true")
				}),
				program("runc run (no network)", func() *exec.Cmd {
					return root.Command(runc, "--root", filepath.Join(bundle, "state"), "run", "--bundle", bundle, "bench")
				}),
				// As root, since some hosts give other users no user namespaces.
				program("bwrap --unshare-all (no network, no limits)", func() *exec.Cmd {
					return root.Command(bwrap, "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "true")
				}),
			}
		},
	}
}

// runcBundle returns a container that runs true from the host's /usr, with the
// namespaces that a sandbox has but no seccomp filter, which favours runc. Its
// cgroup path is relative, so that runc stays beneath this program's group.
func runcBundle(t testing.TB) string {
	const config = `{
		"ociVersion": "1.0.2",
		"process": {"args": ["true"], "cwd": "/", "env": ["PATH=/usr/bin"], "noNewPrivileges": true,
			"user": {"uid": %d, "gid": %d}},
		"root": {"path": "rootfs", "readonly": true},
		"mounts": [
			{"destination": "/proc", "type": "proc", "source": "proc"},
			{"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
			{"destination": "/usr", "type": "bind", "source": "/usr", "options": ["rbind", "ro"]}
		],
		"linux": {
			"cgroupsPath": "cordon-bench-%s",
			"namespaces": [{"type": "pid"}, {"type": "network"}, {"type": "ipc"}, {"type": "uts"}, {"type": "mount"}]
		}
	}`
	bundle := harness.TempDir(t, harness.Root, harness.File{
		Name: "config.json", Content: fmt.Sprintf(config, harness.Alice.UID, harness.Alice.GID, rand.Text()),
	})
	rootfs := filepath.Join(bundle, "rootfs")
	harness.Mkdir(t, harness.Root, rootfs)
	for _, dir := range []string{"lib", "lib64"} {
		harness.Check(t, os.Symlink("usr/"+dir, filepath.Join(rootfs, dir)))
	}
	return bundle
}
