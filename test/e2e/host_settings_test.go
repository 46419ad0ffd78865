package e2e

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

const hostWithCredentials = `
mount -t tmpfs -o mode=755 none /usr/local
mkdir -p /usr/local/etc /etc/apt/auth.conf.d /etc/yum.repos.d /etc/maven /etc/profile.d
rm -f /etc/npmrc /etc/gitconfig /etc/pip.conf /etc/maven/settings.xml
printf '[url "https://s3cret@a.test/"]\n\tinsteadOf = a:\n[http]\n\textraHeader = Authorization: s3cret\n[user]\n\tname = Ann\n' >/etc/gitconfig
printf 'registry=https://a.test/\n//a.test/:_authToken=s3cret\n' >/usr/local/etc/npmrc
ln -s /usr/local/etc/npmrc /etc/npmrc
printf '[global]\nindex-url = https://ann:s3cret@a.test/simple\n' >/etc/pip.conf
printf 'LANG=C\nGITHUB_TOKEN="s3cret"\n' >/etc/environment
echo 'if true; then export API_KEY=s3cret EDITOR=ed; fi' >/etc/profile.d/team.sh
echo 'machine a.test login ann password s3cret' >/etc/apt/auth.conf.d/team.conf
echo 'Acquire::http::Proxy "http://ann:s3cret@a.test:3128";' >/etc/apt/apt.conf
printf '[team]\npassword=s3cret\n' >/etc/yum.repos.d/team.repo
echo '<server><password>s3cret</password></server>' >/etc/maven/settings.xml
mkfifo /etc/curlrc
`

// onHostOf runs a script as root in the supervisor's mount namespace.
func onHostOf(s *harness.Supervisor, script string) harness.Result {
	return s.As(harness.Root).Host("nsenter", "--mount", "--target", strconv.Itoa(s.PID()), "sh", "-ec", script)
}

func TestCredentialsInTheHostsSettingsAreLeftOutAndTheRestWorks(t *testing.T) {
	s := certificateHost(t, hostWithCredentials)
	const search = "grep -rls -D skip s3cret /etc /usr/local /run | wc -l"
	onHostOf(s, "grep -rl -D skip s3cret /etc /usr/local | wc -l").WantOut("9\n")
	boxes := []harness.Sandbox{launchFromSpare(t, s, s.Caller), s.Launch("--filesystem", "full")}
	for _, box := range boxes {
		box.Sh(search + `; git config user.name; git ls-remote --get-url a:r; cat /etc/npmrc /etc/pip.conf /etc/apt/apt.conf
			. /etc/profile.d/team.sh; echo $EDITOR`).WantOut("0\nAnn\nhttps://a.test/r\nregistry=https://a.test/\n//a.test/:_authToken=\n" +
			"[global]\nindex-url = https://a.test/simple\nAcquire::http::Proxy \"http://a.test:3128\";\ned\n")
	}
	s.Sh("grep -c s3cret /etc/pip.conf", "--mount", "/etc/pip.conf").WantOut("1\n")

	// Editors save by renaming.
	onHostOf(s, "for f in /etc/gitconfig /usr/local/etc/npmrc; do cp $f $f.new; mv $f.new $f; done").OK()
	boxes[0].Sh(search).WantOut("0\n")
}

func TestCredentialsInBackupsAndIncludedFilesAreLeftOut(t *testing.T) {
	s := certificateHost(t, `
		mkdir -p /etc/team; rm -f /etc/gitconfig
		for f in npmrc.bak npmrc~ environment.dpkg-old pip.conf-2024; do echo A_TOKEN=s3cret >/etc/$f; done
		printf '[include]\npath = team/first\n' >/etc/gitconfig
		printf '[http]\nextraHeader = s3cret\n[include]\npath = first.d\n[includeIf "gitdir:/none/"]\npath = /etc/team/second\n[user]\nname = Ann\n' >/etc/team/first
		printf '[http]\nextraHeader = s3cret\n[include]\npath = first\n' >/etc/team/second`)
	const search = "grep -rls -D skip s3cret /etc | wc -l"
	onHostOf(s, search).WantOut("6\n")
	launchFromSpare(t, s, s.Caller).Sh(search + "; git config user.name; cat /etc/npmrc.bak").WantOut("0\nAnn\nA_TOKEN=\n")

	s.Spares()
	onHostOf(s, `printf '[http]\nextraHeader = s3cret\n' >/etc/team/first.d`).OK()
	s.Sh(search).WantOut("0\n")
}

func TestSpareDoesNotShowACredentialThatWasAddedSinceItWasBuilt(t *testing.T) {
	s := certificateHost(t, "echo A=1 >/etc/environment")
	for _, c := range [][3]string{
		{"echo A_TOKEN=s3cret >>/etc/environment", "/etc/environment", "A=1\nA_TOKEN=\n"},
		{"echo B=2 >>/etc/environment", "/etc/environment", "A=1\nA_TOKEN=\nB=2\n"},
		{"mkdir -p /etc/profile.d; echo TOKEN=s3cret >/etc/profile.d/new.sh", "/etc/profile.d/new.sh", "TOKEN=\n"},
	} {
		s.Spares()
		onHostOf(s, c[0]).OK()
		s.Run("--", "cat", c[1]).WantOut(c[2])
	}
}

func TestCopyOfASettingsFileHasTheReadersOfItsOriginal(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // It knows no ACLs.
	// The list lets Alice read, and shuts out the file's group, which is Bob's.
	s := certificateHost(t, fmt.Sprintf(`
		mkdir -p /etc/yum.repos.d; cd /etc
		for f in environment pip.conf wgetrc yum.repos.d/a.repo; do rm -f $f; printf 'a=1\npassword=s3cret\n' >$f; done
		chown %[1]d environment; chmod 600 environment
		chgrp %[2]d pip.conf yum.repos.d; chmod 640 pip.conf; chmod 750 yum.repos.d
		chgrp %[3]d wgetrc
		python3 -c 'import os, struct
entries = [(1, 6, -1), (2, 4, %[1]d), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
os.setxattr("wgetrc", "system.posix_acl_access", struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *e) for e in entries))'
		cd /`, harness.Alice.UID, harness.Alice.GID, harness.Bob.GID))
	for _, file := range []string{"/etc/environment", "/etc/pip.conf", "/etc/wgetrc", "/etc/yum.repos.d/a.repo"} {
		s.Run("--", "cat", file).WantOut("a=1\npassword=\n")
		s.As(harness.Bob).Run("--", "cat", file).WantFailure().WantErr("Permission denied")
	}
}
