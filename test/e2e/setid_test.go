package e2e

import (
	"archive/tar"
	"fmt"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const sharedGroup = 43002

// sharedProject returns a caller in a project whose directories have the setgid bit, and a group that is not the caller's first.
func sharedProject(s *harness.Supervisor) (member harness.Caller, dir string) {
	member = s.As(harness.User{UID: harness.Alice.UID, GID: harness.Alice.GID, Groups: []uint32{sharedGroup}})
	dir = member.TempDir()
	member = member.In(dir)
	member.Host("sh", "-ec", fmt.Sprintf("umask 022; chgrp %d .; chmod 2775 .; mkdir -p src/sub; echo text >src/sub/file", sharedGroup)).OK()
	return member, dir
}

// wantNoSetIDFiles fails if anything but a directory has either bit.
func wantNoSetIDFiles(s *harness.Supervisor, dirs ...string) {
	s.As(harness.Root).Host("find", append(dirs, "!", "-type", "d", "-perm", "/6000")...).WantOut("")
}

func TestSetgidProjectBehavesAsItDoesOutside(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	testenv.RequireTool(t, "/usr/bin/python3")
	testenv.RequireTool(t, "/usr/bin/git")
	const work = `set -e; umask 022; PATH=/usr/bin:/bin
		chmod 755 src; chmod -R u+w .; chmod -R g+w src; cp -a src copy
		python3 -c 'import shutil; shutil.copytree("src", "tree")'
		mkdir unpacked; tar -cf - src | tar -C unpacked -xpf -
		mkdir plain; chmod g-s plain; ln -s "$PWD/plain" link; (cd src; chmod g+s ../link); mkdir closed; chmod 2000 closed; chmod 2700 closed
		git init -q --shared repo; cd repo; echo text >file; git add file; git -c user.name=a -c user.email=a@a.test commit -qm one; cd ..
		cp -a src "$scratch/src"; stat -c %a "$scratch/src"; ! chmod g+s absent /usr 2>&1
	`
	const list = `find . ! -type l ! -path '*/objects/*/*' ! -path '*/objects/??' ! -path '*/hooks/*' -printf '%p %m %G\n' | sort`
	s := harness.Start(t)
	outside, _ := sharedProject(s)
	want, wantFiles := outside.Host("sh", "-c", "scratch="+outside.TempDir()+"\n"+work).OK(), outside.Host("sh", "-c", list).OK()+"\n"
	want = strings.Replace(want, "Operation not permitted", "Read-only file system", 1) + "\n"
	for name, flags := range map[string]string{"guarded": "", "unguarded": "--unguarded", "copy-on-write": "--cow"} {
		t.Run(name, func(t *testing.T) {
			member, dir := sharedProject(s)
			member = member.T(t)
			box := member.Launch(append(strings.Fields(flags), "--workspace", dir)...)
			box.Sh("scratch=/tmp\n" + work).WantCode(0).WantOut(want)
			box.Sh(list).WantOut(wantFiles)
			if flags == "--cow" {
				box.Teardown()
				box.Supctl("apply", "--force").OK()
				member.Host("stat", "-c", "%a %g", "src", "copy/sub", "tree").WantOut(strings.Repeat(fmt.Sprintln(2775, sharedGroup), 3))
			} else {
				member.Host("sh", "-c", list).WantOut(wantFiles)
			}
		})
	}
}

// setIDAttempts tries each way to the bits in each directory among its arguments, and prints the errors and modes.
const setIDAttempts = `import os, sys, threading
def attempt(make):
    try: make()
    except OSError as e: return "E%d" % e.errno
    return "%o" % (os.stat("f").st_mode & 0o7777)
def fresh(): open("f", "w").close()
def unnamed(mode): os.link("/proc/self/fd/%d" % os.open(".", os.O_TMPFILE | os.O_WRONLY, mode), "f", src_dir_fd=os.open(".", 0))
ways = [
    lambda mode: (fresh(), os.chmod("f", mode)),
    lambda mode: os.fchmod(os.open("f", os.O_CREAT | os.O_WRONLY), mode),
    lambda mode: (fresh(), os.chmod("/proc/self/fd/%d" % os.open("f", os.O_PATH), mode)),
    lambda mode: os.open("f", os.O_CREAT | os.O_WRONLY, mode),
    lambda mode: os.mknod("f", mode),
    unnamed,
]
os.umask(0o022)
for directory in sys.argv[1:]:
    os.chdir(directory)
    for mode in 0o4755, 0o2755:
        results = []
        for way in ways:
            results.append(attempt(lambda: way(mode)))
            if os.path.exists("f"): os.rename("f", "%o-%d" % (mode, len(results)))
        print(*results)

    # A link and a descriptor that lead now to a directory, and now to a file.
    fresh(); os.mkdir("d"); link = "/dev/shm/link"
    files, fd, done = [os.open(name, os.O_RDONLY) for name in "fd"], os.open("d", os.O_RDONLY), False
    def swap():
        while not done:
            for name, file in zip("fd", files):
                os.symlink(directory + "/" + name, link + "2"); os.rename(link + "2", link); os.dup2(file, fd)
    swapper = threading.Thread(target=swap); swapper.start()
    for _ in range(40):
        for target in link, fd:
            attempt(lambda: os.chmod(target, 0o6755)); attempt(lambda: os.chmod(target, 0o2755))
            assert os.stat("f").st_mode & 0o6000 == 0 or directory == "/var/tmp"
    done = True; swapper.join()
`

func TestNoSetuidOrSetgidFileReachesTheHost(t *testing.T) {
	python := testenv.RequireTool(t, "/usr/bin/python3")
	const own, refused = "4755 4755 4755 E1 E1 E1\n2755 2755 2755 E1 E1 E1\n", "E1 E1 E1 E1 E1 E1\n"
	const dropped, droppedByGuard = refused + "755 755 755 E1 E1 E1\n", refused + "755 755 755 755 E1 755\n"
	s := harness.Start(t)
	for name, c := range map[string]struct{ flags, workspace, mount string }{
		"guarded":       {"", droppedByGuard, droppedByGuard},
		"unguarded":     {"--unguarded", dropped, dropped},
		"copy-on-write": {"--cow", dropped, droppedByGuard},
	} {
		t.Run(name, func(t *testing.T) {
			alice := s.T(t)
			workspace, mount, out := alice.TempDir(), alice.TempDir(), alice.TempDir()
			// What chmod -R repeats, it can leave out.
			alice.In(workspace).Host("sh", "-c", "touch old; chmod 6555 old").OK()
			box := alice.Launch(append(strings.Fields(c.flags), "--workspace", workspace, "--mount", mount+":/m:rw", "--volume", name+":/v")...)
			box.Exec(python, "-c", setIDAttempts, workspace, "/m", "/v", "/var/tmp").WantCode(0).WantOut(c.workspace + c.mount + dropped + own)
			box.Sh("chmod u+w old; stat -c %a old").WantOut("755\n")
			box.Sh("for to in . /m /v; do cp -a /var/tmp $to/copy; cp -a /var/tmp /dev/shm/moved; mv /dev/shm/moved $to; ln /var/tmp/4755-1 $to/linked; done 2>/dev/null; " +
				"find . /m /v ! -type d -perm /6000; ls /v/moved/4755-1").WantOut("/v/moved/4755-1\n")
			alice.Supctl("cp", box.ID+":/var/tmp/4755-1", out).OK()
			alice.Supctl("cp", box.ID+":/var/tmp/2755-1", out).OK()
			if c.flags == "--cow" {
				box.Teardown()
				box.Supctl("apply", "--force").OK()
			}
			wantNoSetIDFiles(s, workspace, mount, out)
		})
	}
}

func TestImageRootKeepsSetuidProgramsInItsOwnLayer(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s, source := harness.Start(t), harness.TempDir(t, harness.Alice, harness.File{Name: "ids.c", Content: `#include <fcntl.h>
		#include <stdio.h>
		#include <unistd.h>
		int main(int argc, char **argv) {
			return (argc > 1 ? write(open(argv[1], O_CREAT | O_WRONLY, 06777), "x", 0) : printf("%d %d\n", geteuid(), getegid())) < 0;
		}`})
	s.In(source).Host(testenv.RequireTool(t, "/usr/bin/gcc"), "-static", "-o", "ids", "ids.c").OK()
	image := imageArchive(t, imageOf(t, []imageEntry{{tar.TypeReg, "ids", harness.ReadFile(t, source+"/ids"), 0o755}}))
	for name, flags := range map[string]string{"guarded": "", "unguarded": "--unguarded"} {
		t.Run(name, func(t *testing.T) {
			alice := s.T(t)
			workspace := alice.TempDir()
			alice.Host("sh", "-c", `cp "$0/ids" "$1"; chmod 755 "$1"; chmod 4755 "$1/ids"`, source, workspace).OK()
			box := alice.Launch(append(strings.Fields(flags), "--image", image, "--root", "--workspace", workspace+":/w", "--volume", name+":/v")...)
			box.Sh("su service -c /ids; chown 0:7 /ids; chmod 6755 /ids; su service -c '/ids; /w/ids'; rm /w/ids").WantOut("100 101\n0 7\n100 101\n")

			// Each user has its own rights, and no others.
			box.Sh(`mkdir -m 700 /closed /theirs; touch /closed/f /roots /theirs/f /theirs/g; chown -R service:service /theirs /closed/f; chgrp 7 /theirs/g
				su service -c 'chmod 4755 /roots /closed/f; chmod 6755 /theirs/f /theirs/g'; stat -c %a /roots /closed/f /theirs/f /theirs/g`).
				WantOut("644\n644\n6755\n4755\n").WantErr("/roots: Operation not permitted", "/closed/f: Permission denied")

			box.Sh("chmod 755 /ids; touch /tmp/old; for f in /tmp/new /tmp/old /w/new /v/new; do /ids $f && stat -c %a $f; done").WantOut("6755\n644\n755\n755\n")
			box.Sh("chmod u+s /w/new || chmod u+s /v/new").WantFailure().WantErr(filterRefused)
			box.Sh("mkdir /w/d; chmod g+s /w/d; stat -c %a /w/d").WantOut("2755\n")
			wantNoSetIDFiles(s, workspace)
		})
	}
}

func TestGitCommitsInASharedRepository(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	const commit = "echo $0 >file; git add file; git -c user.name=a -c user.email=a@a.test commit -qm $0"
	for _, mode := range []string{"sync", "private", "shared"} {
		member, dir := sharedProject(s)
		member.Host("sh", "-ec", "umask 022; git init -q --shared; "+commit, "first").OK()
		member.Run("--workspace", dir, "--git", mode, "--", "sh", "-ec", commit+"; git gc -q", "second").WantCode(0)
		member.Host("git", "log", "--all", "--format=%s").WantOutHas("second\n")
		// The group's other members must still be able to write there.
		member.Host("find", ".git/objects", ".git/refs", "-type", "d", "(", "!", "-perm", "-2070", "-o", "!", "-gid", fmt.Sprint(sharedGroup), ")").WantOut("")
	}
}

func TestKeptSandboxKeepsItsBitsAndGroups(t *testing.T) {
	s := harness.Start(t, harness.Survivable())
	member, dir := sharedProject(s)
	for _, flags := range [][]string{nil, {"--image", imageWithUsers(t), "--root"}} {
		box := member.Launch(append(flags, "--keep", "--disk", "64MiB", "--workspace", dir)...)
		const show = "stat -c '%a %g' /tmp/src /tmp/src/sub/file"
		want := box.Sh("cp -a src /tmp; chmod 6755 /tmp/src/sub/file; stat -c '2755 %g\n6755 %g' src").WantCode(0).Stdout
		box.Sh(show).WantOut(want)
		box.Supctl("stop").OK()
		box.Supctl("start").OK()
		box.Sh(show).WantOut(want)
		box.Teardown()
	}
}
