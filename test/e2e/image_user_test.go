package e2e

import (
	"archive/tar"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// imageWithUsers has the user db, who is also in the group certs.
func imageWithUsers(t *testing.T, more ...imageEntry) string {
	t.Helper()
	return imageArchive(t, imageOf(t, append(more,
		imageFile("etc/passwd", "root:x:0:0::/root:/bin/sh\nservice:x:100:101::/:/bin/sh\ndb:x:200:201::/var/db:/bin/sh\n"),
		imageFile("etc/group", "root:x:0:\nservice:x:101:\ndb:x:201:\ncerts:x:202:db\n"))))
}

func TestCommandRunsAsAnotherUserOfTheImage(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s, image := harness.Start(t, harness.Survivable()), imageWithUsers(t)
	const whoAmI = `echo $(id -u) $(id -g) $(id -G | xargs -n1 | sort -n) $USER $HOME $(awk '/^CapEff/ {print $2}' /proc/self/status)`
	const db = "200 201 0 201 202 db /var/db 0000000000000000\n"
	s.Sh(whoAmI, "--image", image, "--root", "--user", "db").WantOut(db)

	box := s.Launch("--image", image, "--root", "--workspace", s.TempDir())
	for user, want := range map[string]string{
		"db": db, "200": db, "db:service": "200 101 0 101 db /var/db 0000000000000000\n",
		"4321": "4321 4321 0 4321 / 0000000000000000\n", "root": "0 0 0 root /root 00000000000000fb\n",
	} {
		box.Sh(whoAmI, "--user", user).WantOut(want)
	}
	box.Sh("echo $HOME; echo text >/dev/stderr; ! touch /etc/f 2>/dev/null", "-u", "db", "--env", "HOME=/h").WantOut("/h\n").WantErr("text")
	box.Sh("stat -Lc %U $(tty)", "-u", "db", "-t").WantOutHas("db")
	box.Sh("echo late:x:300:300::/:/bin/sh >>/etc/passwd; mkdir -m 700 /own; printf '#!/bin/sh\nid -un' >/own/tool; chmod 700 /own/tool; chown -R late /own").OK()
	s.Kill()
	s.Restart()
	box.Supctl("exec", "-u", "late", "--env", "PATH=/own:/bin", "--", "tool").WantOut("late\n")

	waiting := box.Background("exec", "-u", "db", "--", "sh", "-c", "trap 'exit 7' TERM; echo up; sleep 600 & wait")
	waiting.AwaitOut("up")
	waiting.Signal(syscall.SIGTERM)
	waiting.Wait().WantCode(7)

	for user, want := range map[string]string{
		"absent": `no user "absent"`, "db:absent": `no group "absent"`, "65536": "ids end at 65535", strings.Repeat("x", 257): "too long",
	} {
		box.Sh("true", "--user", user).WantCode(125).WantErr(want)
	}
	box.Sh("rm /etc/group; mkfifo /etc/group").OK()
	box.Sh("true", "--user", "db").WantCode(125).WantErr("/etc/group is not a regular file")
	s.Sh("true", "--image", image, "--user", "db").WantCode(125).WantErr("has one user", "--root")
}

func TestImageRootChangesGroupsButNeverDropsTheCallers(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s, programs := harness.Start(t), samplePrograms(t)
	s.In(programs).Host(testenv.RequireTool(t, "/usr/bin/gcc"), "-static", "-pthread", "-o", "groups", "groups.c").OK()
	image := imageWithUsers(t, imageEntry{tar.TypeReg, "race", harness.ReadFile(t, programs+"/groups"), 0o755})
	for name, flags := range map[string]string{"guarded": "", "unguarded": "--unguarded"} {
		t.Run(name, func(t *testing.T) {
			member, dir := sharedProject(s)
			box := member.T(t).Launch(append(strings.Fields(flags), "--image", image, "--root", "--workspace", dir)...)
			box.Sh(`echo key >/key; chown service:certs /key; chmod 640 /key; su db -c 'cat /key; id -G | xargs -n1 | sort -n | xargs'`).WantOut("key\n0 201 202 65000\n")
			box.Sh(`chown db:service /key; su service -c 'cat /key'; chgrp certs /key; su service -c 'cat /key'`).WantCode(1).WantOutHas("key").WantErr("Permission denied")
			box.Sh(`touch /f; chown db:certs /f; su db -c 'chmod g+s /f'; stat -c %a /f`).WantOut("2644\n")
			box.Exec("/race").WantCode(137).WantNowhere("dropped")

			// The caller's groups have ids inside, so a copy can keep them.
			box.Sh("stat -c %G src").WantOut("host-43002\n")
			box.Sh("cp -a src /tmp/src && chmod g-s . && cp -a /tmp/src copy").OK()
			member.Host("stat", "-c", "%a %g", "copy").WantOut("2755 43002\n")
		})
	}
}

func TestSetgroupsSucceedsWhereGroupsCannotChange(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // It needs the seccomp listener, which this test takes.
	s := harness.Start(t, harness.Wrapper(testenv.RequireTool(t, "/usr/bin/python3"), "-c", withListener))
	image := imageWithUsers(t)
	s.Sh("su db -c 'id -G'", "--image", image, "--root").WantOut("201 0\n")

	crowded := harness.Alice
	for gid := range uint32(200) {
		crowded.Groups = append(crowded.Groups, 50000+gid)
	}
	harness.Start(t).As(crowded).Sh("su db -c 'id -u; grep ^Groups /proc/self/status | wc -w'", "--image", image, "--root").WantOut("200\n202\n")
}
