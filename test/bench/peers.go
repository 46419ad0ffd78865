package main

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// peers runs the programs that Cordon is compared with. They run as root, since
// some hosts give other users no user namespaces.
type peers struct {
	t    testing.TB
	root harness.Caller
}

func peersOf(t testing.TB, s *harness.Supervisor) peers { return peers{t, s.As(harness.Root)} }

func (p peers) command(tool string, args ...string) *exec.Cmd {
	return p.root.Command(testenv.RequireTool(p.t, tool), args...)
}

func (p peers) bwrap(args ...string) *exec.Cmd {
	return p.command("bwrap", append([]string{"--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"}, args...)...)
}

func (p peers) bwrapTrue() contender {
	return program("bwrap --unshare-all (no network or limits)", func() *exec.Cmd { return p.bwrap("true") }).asBaseline("bwrap")
}

// slirped is bubblewrap with a network from slirp4netns and an allowlist of addresses.
type slirped struct {
	peers
	cmd *exec.Cmd
	// Bubblewrap names its child on info, and holds it until release is closed.
	info, release *os.File
	slirp         *exec.Cmd
}

func (p peers) slirped(argv ...string) *slirped {
	s := &slirped{peers: p, cmd: p.bwrap(append([]string{"--info-fd", "3", "--block-fd", "4"}, argv...)...)}
	info, tell := pipe(p.t)
	block, release := pipe(p.t)
	s.cmd.ExtraFiles, s.info, s.release = []*os.File{tell, block}, info, release
	return s
}

func pipe(t testing.TB) (r, w *os.File) {
	r, w, err := os.Pipe()
	harness.Check(t, err)
	return r, w
}

// connect follows the start of cmd, and lets its program run. The network and the
// rules are set up side by side, which favours the peer.
func (s *slirped) connect() error {
	ipc.CloseAll(s.cmd.ExtraFiles)
	defer ipc.CloseAll([]*os.File{s.info, s.release})
	var child struct {
		PID int `json:"child-pid"`
	}
	if err := json.NewDecoder(s.info).Decode(&child); err != nil {
		return fmt.Errorf("bwrap did not name its child: %w", err)
	}
	// Bubblewrap fails if slirp4netns raises the loopback before it has.
	for began := time.Now(); !strings.Contains(harness.ReadFile(s.t, fmt.Sprintf("/proc/%d/net/fib_trie", child.PID)), "127.0.0.1"); {
		if time.Since(began) > testenv.Patience {
			return errors.New("bwrap did not raise its loopback")
		}
		// Not time.Sleep, which an idle runtime rounds up to a millisecond.
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 100_000}, nil)
	}
	ready, tell := pipe(s.t)
	defer ready.Close()
	s.slirp = s.command("slirp4netns", "--configure", "--mtu=65520", "--disable-host-loopback", "--ready-fd=3", fmt.Sprint(child.PID), "tap0")
	s.slirp.ExtraFiles = []*os.File{tell}
	if err := errors.Join(s.slirp.Start(), tell.Close(), s.loadRules(child.PID)); err != nil {
		return err
	}
	if _, err := io.ReadFull(ready, make([]byte, 1)); err != nil {
		return fmt.Errorf("slirp4netns did not become ready: %w", err)
	}
	return nil
}

func (s *slirped) loadRules(pid int) error {
	file, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return err
	}
	defer file.Close()
	// It refuses this program's own namespace.
	ns, err := netns.FromFile(file)
	if err != nil {
		return err
	}
	allowed := []string{world.ServerA}
	for i := range usualRules - 1 {
		allowed = append(allowed, fmt.Sprint("198.51.100.", 2*i))
	}
	nft := s.command("nft", "-f", "-")
	nft.Stdin = strings.NewReader("table inet bench { chain output { type filter hook output priority 0; policy drop; ip daddr { " +
		strings.Join(allowed, ", ") + " } counter accept; }; }\n")
	return ns.Do(func() error { return succeed(nft) })
}

func (s *slirped) disconnect() error {
	err := s.slirp.Process.Kill()
	_ = s.slirp.Wait() // It reports the kill.
	return err
}

// slirpedTrue times the stopping of slirp4netns only if whole. That waits for the
// kernel to remove the tap device, which is most of the time.
func (p peers) slirpedTrue(whole bool) contender {
	var s *slirped
	start := func() error {
		s = p.slirped("true")
		s.cmd.Stderr = os.Stderr
		if err := s.cmd.Start(); err != nil {
			return err
		}
		if err := s.connect(); err != nil {
			return err
		}
		return s.cmd.Wait()
	}
	if !whole {
		return contender{name: "bwrap + slirp4netns + nft", baseline: "slirp", run: start, after: func() error { return s.disconnect() }}
	}
	return contender{name: "bwrap + slirp4netns + nft, and its exit", baseline: "slirp and exit", run: func() error {
		if err := start(); err != nil {
			return err
		}
		return s.disconnect()
	}}
}

// srtTrue needs the package that make bench installs.
func (p peers) srtTrue(prefix string) contender {
	const rarely = 10
	settings, err := json.Marshal(map[string]map[string][]string{
		"network":    {"allowedDomains": usualAllowlist(), "deniedDomains": {}},
		"filesystem": {"denyRead": {}, "allowWrite": {}, "denyWrite": {}},
	})
	harness.Check(p.t, err)
	home := p.root.TempDir(harness.File{Name: "settings.json", Content: string(settings)})
	args := []string{filepath.Join(prefix, "node_modules/.bin/srt"), "--settings", "settings.json", "true"}
	c := program("srt (sandbox-runtime)", func() *exec.Cmd {
		return peers{p.t, p.root.In(home).Env("HOME=" + home)}.command("node", args...)
	})
	c.every = rarely
	return c
}

// runc returns a function that runs runc on a container which runs true from the
// host's /usr. It has the namespaces that a sandbox has but no seccomp filter, which
// favours runc. Its cgroup path is relative, so that it stays beneath this program's group.
func (p peers) runc() func(args ...string) error {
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
	bundle := p.root.TempDir(harness.File{
		Name: "config.json", Content: fmt.Sprintf(config, harness.Alice.UID, harness.Alice.GID, rand.Text()),
	})
	rootfs := filepath.Join(bundle, "rootfs")
	harness.Mkdir(p.t, harness.Root, rootfs)
	for _, dir := range []string{"lib", "lib64"} {
		harness.Check(p.t, os.Symlink("usr/"+dir, filepath.Join(rootfs, dir)))
	}
	inBundle := peers{p.t, p.root.In(bundle)}
	return func(args ...string) error {
		// No output is captured: a container that is only created would hold the pipe.
		return inBundle.command("runc", slices.Concat([]string{"--root", filepath.Join(bundle, "state")}, args)...).Run()
	}
}

func (p peers) runcTrue() contender {
	runc := p.runc()
	return contender{name: "runc run (no network or seccomp)", baseline: "runc", run: func() error { return runc("run", "bench") }}
}
