//go:build dist

// Package systemd installs the packages under a real systemd. It changes the
// system that it runs on, so it runs only in the VM, started by ./boot.
package systemd

import (
	"bytes"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const (
	home          = "/tmp/operator"
	stateDir      = "/var/lib/cordon"
	sandboxesUnit = "/sys/fs/cgroup/system.slice/cordon-sandboxes.service"
)

// as runs commands, which must succeed, as a user who has just logged in.
func as(t *testing.T, user, commands string) string {
	t.Helper()
	cmd := exec.Command("setpriv", "--reuid", user, "--regid", user, "--init-groups", "bash", "-euo", "pipefail", "-c", commands)
	cmd.Dir, cmd.Env = home, []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "USER=" + user}
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	began := time.Now()
	out, err := cmd.Output()
	t.Logf("%s$ %s\n%.3000s%s(%v after %v)", user, commands, out, &stderr, err, time.Since(began).Round(time.Second))
	harness.Check(t, err)
	return string(out)
}

func prepare(t *testing.T) {
	t.Helper()
	if !harness.Exists("/run/vm/share/job") || !harness.Exists("/run/systemd/system") {
		t.Fatal("run this by make test-dist")
	}
	harness.Check(t, os.Mkdir(home, 0o755))
	harness.Check(t, os.WriteFile("/etc/sudoers", []byte("Defaults !fqdn,!pam_session,!pam_acct_mgmt\nolga ALL=(ALL) NOPASSWD: ALL\n"), 0o440))
	as(t, "root", "useradd --no-log-init -U olga; chown olga: .; mkdir dist; cp "+harness.Checkout(t, "dist")+"/*{amd64.deb,x86_64.rpm} dist")
	// Only /tmp is on a disk, which images and kept sandboxes need.
	as(t, "root", "mkdir -m 700 /tmp/state "+stateDir+"; mount --bind /tmp/state "+stateDir)
	t.Cleanup(func() {
		if t.Failed() {
			as(t, "root", "journalctl --no-pager -o cat -n 40 -u 'cordon*'")
		}
	})
}

func sandboxGroups() []string {
	groups, _ := filepath.Glob(sandboxesUnit + "/cordon-*")
	return groups
}

func wantRemoved(t *testing.T) {
	t.Helper()
	testenv.Eventually(t, "the sandboxes' cgroup to go", func() bool { return !harness.Exists(sandboxesUnit) })
	for _, path := range []string{
		"/usr/bin/supctl", "/run/cordon", "/run/cordon-api", "/etc/systemd/system/multi-user.target.wants/cordon-api.service",
		"/usr/lib/systemd/system/cordon.service",
		"/etc/systemd/system/multi-user.target.wants/cordon.service", "/sys/fs/cgroup/system.slice/cordon.service",
	} {
		if harness.Exists(path) {
			t.Errorf("%s is left", path)
		}
	}
}

// The steps share one boot, and each builds on the last. -short leaves out those
// that take longest under emulation.
func TestAnOperatorGetsFromThePackageToSandboxesThatOutliveRestarts(t *testing.T) {
	prepare(t)
	page := harness.ReadPage(t, "docs/guide/install.md")
	page.Block("sh", "make dist") // has made what is tested here
	step := func(name string, do func(*testing.T)) {
		if !t.Run(name, do) {
			t.FailNow()
		}
	}

	step("the page leads to a confined command", func(t *testing.T) {
		// Nothing waits for readiness but systemd, and this login is not yet in the group.
		as(t, "olga", page.Block("sh", "dpkg -i")+"test -S /run/cordon/supervisor.sock; { supctl ls || true; } 2>&1 | grep 'permission denied'")
		if out := as(t, "olga", page.Block("sh", "supctl doctor")); !strings.HasSuffix(out, page.Block("text", "refused")) {
			t.Error("the output is not the page's")
		}
	})

	listener, err := net.Listen("tcp", "127.0.0.1:8000")
	harness.Check(t, err)
	harness.Serve(t, listener, harness.Says("host"))
	as(t, "olga", "supctl launch --name dev --memory 64MiB --allow localhost:8000; supctl exec dev -d -- sleep 6000")
	const check = `supctl exec dev -- sh -ec 'pgrep -x sleep; curl -sS http://127.0.0.1:8000/'`
	alive := as(t, "olga", check)
	survives := func(name, action string) {
		step("a sandbox outlives "+name, func(t *testing.T) {
			const pid = "systemctl show -P MainPID cordon"
			as(t, "root", "old=$("+pid+"); "+action+"; test $old != $("+pid+")")
			if as(t, "olga", check) != alive {
				t.Error("it is not as it was")
			}
		})
	}
	survives("a restart", "systemctl restart cordon")
	survives("kill -9", `kill -9 $old
		timeout 60 sh -c "while systemctl show cordon -p MainPID -p ActiveState | grep -qxE 'MainPID=$old|ActiveState=(activating|deactivating|failed)'; do sleep 0.2; done"`)
	if !testing.Short() {
		survives("an upgrade", "dpkg -i dist/*.deb")
		survives("a bad config, which doctor names", `echo 'admin: []' >>/etc/cordon/config.yaml
		if systemctl restart cordon; then exit 1; fi
		{ supctl doctor || true; } | grep 'unknown key "admin"'
		sed -i '$d' /etc/cordon/config.yaml; systemctl reset-failed cordon; systemctl restart cordon`)
	}

	step("its limits still hold, and it can be watched", func(t *testing.T) {
		as(t, "olga", "supctl exec dev -- dd if=/dev/zero of=/dev/null bs=128M count=1 && exit 1 || test $? = 137")
		operating := harness.ReadPage(t, "docs/guide/operating.md")
		out := as(t, "olga", operating.Block("sh", "supctl top")+operating.Block("sh", "/metrics"))
		if !regexp.MustCompile(`(?s)\ndev .*localhost:8000.*cordon_sandboxes\{state="running"\} 1\n`).MatchString(out) {
			t.Error("top or the metrics do not show it")
		}
	})

	step("a standalone run leaves an ordinary service's cgroup alone", func(t *testing.T) {
		const show = "grep ^0:: /proc/self/cgroup"
		out := as(t, "olga", "sudo supctl run --standalone -- "+show+"; "+show)
		if !regexp.MustCompile(`^0::/system.slice/run-\w+\.scope/cordon-.*\n0::/system.slice/job.service\n$`).MatchString(out) {
			t.Error("the cgroups are not a scope's and the job's")
		}
		testenv.Eventually(t, "the scope and the state to go", func() bool {
			scopes, _ := filepath.Glob("/sys/fs/cgroup/system.slice/run-*")
			state, _ := filepath.Glob("/var/lib/cordon-*")
			return len(scopes)+len(state) == 0
		})
	})

	step("the remote API is off until it is turned on, and then has no privilege", func(t *testing.T) {
		as(t, "root", "test $(systemctl is-enabled cordon-api),$(systemctl is-active cordon-api) = disabled,inactive; id cordon-api")
		if testing.Short() {
			return
		}
		key := strings.TrimSpace(as(t, "olga", harness.ReadPage(t, "docs/install.md").Block("sh", "cordon-api")))
		call := "curl -sS --fail-with-body --retry 120 --retry-delay 1 --retry-connrefused -H 'X-API-Key: " + key + "' http://127.0.0.1:3000/v2/sandboxes"
		as(t, "olga", call+` -d '{"timeout": 3600}' | grep sandboxID`)
		as(t, "root", `old=$(systemctl show -P MainPID cordon-api)
		test $(grep -cP '^(CapBnd:\t0+|NoNewPrivs:\t1|Seccomp:\t2)$' /proc/$old/status),$(stat -c %U /proc/$old) = 3,cordon-api
		dpkg -i dist/*.deb; test $old != $(systemctl show -P MainPID cordon-api)`)
		as(t, "olga", call+` | grep '"state":"running"'`)
	})

	step("a stop tears it down", func(t *testing.T) {
		before := sandboxGroups()
		as(t, "root", "systemctl stop cordon; test $(systemctl show -P Result cordon) = success; umount -l "+stateDir)
		if after := sandboxGroups(); len(before) == 0 || len(after) > 0 {
			t.Errorf("the cgroups went from %q to %q", before, after)
		}
	})

	step("removal leaves no sandbox", func(t *testing.T) {
		as(t, "olga", "sudo systemctl start cordon; supctl launch\n"+page.Block("sh", "--purge"))
		wantRemoved(t)
	})
	page.WantAllUsed()
	if testing.Short() {
		return
	}

	step("the rpm does the same", func(t *testing.T) {
		// Debian's rpm knows of no package, not even the one that has /bin/sh.
		as(t, "olga", "sudo rpm --dbpath /tmp/rpm -U --nodeps dist/*.rpm; sudo systemctl is-enabled cordon; supctl launch; sudo rpm --dbpath /tmp/rpm -e cordon")
		wantRemoved(t)
	})
}
