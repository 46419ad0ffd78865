//go:build debian

// Package debian runs real programs in a sandbox: Debian's packages in a Debian root, and CPython's
// test suite. make test-debian downloads them first, so no test needs the network.
package debian

import (
	"net/http"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestPackagesInstallTheirServicesStartAndSudoWorks(t *testing.T) {
	fetched := harness.Checkout(t, ".cache/debian")
	t.Cleanup(harness.World(t).Handle("apt.wild.test", http.FileServer(http.Dir(fetched+"/mirror"))))
	s := harness.Start(t)
	image := s.TempDir() + "/debian.tar"
	s.As(harness.Root).Host("install", "-m", "644", fetched+"/image.tar", image).OK()

	workspace := s.TempDir()
	box := s.Launch("--image", image, "--root", "--workspace", workspace, "--allow", "apt.wild.test", "--memory", "2GiB", "--env", "DEBIAN_FRONTEND=noninteractive")
	box.Background("exec", "--", "sh", "-c", "apt-get update && apt-get install -y git openssh-client sudo redis-server postgresql").WaitFor(15 * time.Minute).OK()
	box.Sh("dpkg --audit; stat -c '%a %U:%G' /usr/bin/sudo /usr/bin/ssh-agent /etc/ssl/private").WantOut("4755 root:root\n2755 root:_ssh\n710 root:ssl-cert\n")
	box.Sh("git init -q --shared repo && ssh -V && ssh-agent true").OK()

	box.Sh("service postgresql start && service redis-server start").OK()
	// The key for TLS is readable only by a group of postgres's.
	box.Sh("psql -Atc 'select current_user' -c 'show ssl'", "--user", "postgres", "--cwd", "/").WantOut("postgres\non\n")
	box.Sh("until redis-cli ping 2>/dev/null; do sleep 0.1; done; stat -c %U /proc/$(cat /run/redis/redis-server.pid)/task", "--timeout", "1m").WantOut("PONG\nredis\n")
	box.Sh("service postgresql stop && ! pg_isready").OK()

	box.Sh("useradd -m -G sudo ann && useradd -m bob && printf 'ann:secret\nbob:secret\n' | chpasswd").OK()
	const sudo = "echo secret | sudo -Sp '' id -un"
	box.Sh(sudo, "--user", "ann").WantOut("root\n")
	box.Sh(sudo, "--user", "ann", "-t").WantCode(0).WantOutHas("root")
	box.Exec("su", "-", "ann", "-c", sudo).WantOut("root\n")
	box.Sh(sudo, "--user", "bob").WantFailure().WantErr("not in the sudoers file")
	box.Sh("echo wrong | sudo -kS true", "--user", "ann").WantFailure().WantErr("incorrect password")
	box.Sh("echo secret | sudo -S cp -p /usr/bin/sudo .; test -s sudo", "--user", "ann").OK()
	s.As(harness.Root).Host("find", workspace, "!", "-type", "d", "-perm", "/6000").WantOut("")
}

func TestPgVirtualenvRunsTheHostsPostgres(t *testing.T) {
	harness.Start(t).Run("--", testenv.RequireTool(t, "/usr/bin/pg_virtualenv"), "psql", "-Atc", "select 6 * 7").WantCode(0).WantOutHas("42\n")
}
