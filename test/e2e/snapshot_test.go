package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func snapshotNames(c harness.Caller) (names []string) {
	for _, s := range harness.JSON[cordonv1.ListSnapshotsResponse](c.Supctl("snapshot", "ls", "-o", "json")).GetSnapshots() {
		names = append(names, s.GetName())
	}
	return names
}

// oneOfEach makes what a careless copy would change, and describeFiles prints it.
const (
	oneOfEach = `set -e; mkdir -p d/e gone; echo data >d/e/f; ln d/e/f hard; ln -s nowhere link; touch gone/x; chmod 2750 d
		truncate -s 1G sparse; echo end >>sparse; touch -d 2001-02-03 hard; echo home >~/f`
	describeFiles = `find . ! -name . | sort | while read -r f; do
		if test -d "$f"; then stat -c '%n %a %u:%g' "$f"; else stat -c '%n %f %u:%g %h %s %Y' "$f"; fi; done
		cat hard ~/f; test $(stat -c %b sparse) -lt 1000`
)

// aPipe adds a named pipe to oneOfEach, except under gVisor, which keeps those off the disk.
func aPipe() string {
	if harness.UnderGVisor() {
		return ""
	}
	return "; mkfifo fifo"
}

func TestSnapshotIsExactImmutableAndPrivate(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--name", "dev", "--keep", "--disk", "64MiB")
	const attribute = `python3 -c 'import os; print(os.getxattr("hard", "user.k"))'`
	box.Sh(oneOfEach + aPipe() + `; python3 -c 'import os; os.setxattr("hard", "user.k", b"v")'`).OK()
	want := box.Sh(describeFiles + "; " + attribute).WantOutHas("b'v'").Stdout
	s.Supctl("snapshot", "save", "dev", "ready").WantOut("")
	s.Supctl("snapshot", "save", "dev", "ready").WantCode(125).WantErr("never changes")
	box.Sh("echo later >>hard; rm link").OK()
	s.Sh("rm -r d; echo changed >hard", "--from", "ready").OK()
	s.Sh(describeFiles+"; "+attribute, "--from", "ready").WantOut(want)

	bob := s.As(harness.Bob)
	bob.Sh("true", "--from", "ready").WantCode(125).WantErr(`no snapshot "ready"`)
	bob.Supctl("snapshot", "rm", "ready").WantCode(125)
	bob.Supctl("snapshot", "ls", "--all-owners").WantCode(125).WantErr("only an admin")
	s.As(harness.Root).Supctl("snapshot", "save", box.ID, "theirs").WantCode(125).WantErr("only its owner")
	s.Supctl("snapshot", "save", s.Launch().ID, "x").WantCode(125).WantErr("--keep", "--disk")
	s.Sh("true", "--from", "ready", "--root").WantCode(125).WantErr("did not have this")
	s.Sh("true", "--from", "ready", "--image", "a.test/x").WantCode(125).WantErr("its own root")

	// What is made from a snapshot outlasts it, and the sandbox that it was taken of.
	child := s.Launch("--from", "ready", "--keep", "--disk", "32MiB")
	box.Teardown()
	s.Restart()
	if got := snapshotNames(s.Caller); !slices.Equal(got, []string{"ready"}) || len(snapshotNames(bob)) > 0 {
		t.Errorf("the snapshots are %q", got)
	}
	s.Supctl("snapshot", "rm", "ready").OK()
	child.Supctl("start").OK()
	child.Sh(describeFiles + "; " + attribute).WantOut(want)

	// Changes to a lower layer: through one of two hard links, a deletion, a directory that is moved, and one that is replaced.
	child.Sh("set -e; echo more >>hard; rm -f fifo; mv d moved; rm -r gone; mkdir gone; cmp hard moved/e/f").OK()
	want = child.Sh(describeFiles + "; cat moved/e/f").Stdout
	s.Supctl("snapshot", "save", child.ID, "second").OK()
	child.Supctl("stop").OK()
	s.Supctl("snapshot", "save", child.ID, "stopped").OK()
	child.Teardown()
	for _, name := range []string{"second", "stopped"} {
		s.Sh(describeFiles+"; cat moved/e/f; echo again >>moved/e/f; cmp hard moved/e/f", "--from", name).WantOut(want)
	}
	layers, _ := filepath.Glob(s.StateDir + "/kept/v1/*/snapshot-*/layer-*")
	for _, layer := range layers {
		s.As(harness.Root).Host(testenv.RequireTool(t, "e2fsck"), "-fn", layer).OK()
	}
	s.Supctl("snapshot", "rm", "second", "stopped").OK()
	wantKeptDirs(t, s, 0)
	awaitLoopDevices(t, s, 0)
}

func TestSnapshotOfABusySandboxIsOfOneInstant(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--disk", "128MiB")
	// Two counters, of which the first is never behind, and one is written through a mapping. Neither is ever synced.
	writer := box.Background("exec", "--", "python3", "-uc", `
import mmap, os
os.makedirs("many"); open("a", "wb").write(bytes(8)); open("bulk", "wb").write(os.urandom(24 << 20))
f = open("a", "r+b"); a = mmap.mmap(f.fileno(), 8); print("writing")
for n in range(1, 1 << 40):
    a[:] = n.to_bytes(8, "big")
    open("b.new", "w").write(str(n)); os.rename("b.new", "b"); open(f"many/{n % 2000}", "w").write("x" * 5000)`)
	writer.AwaitOut("writing")
	box.Sh("until test -e b; do sleep 0.05; done").OK()
	for n := range 3 {
		name := fmt.Sprint("s", n)
		s.Supctl("snapshot", "save", box.ID, name).OK()
		s.Sh(`python3 -c 'print(int.from_bytes(open("a", "rb").read(), "big") - int(open("b").read()) in (0, 1))'`, "--from", name).WantOut("True\n")
	}
	s.Sh("md5sum bulk", "--from", "s2").WantOut(box.Sh("md5sum bulk").Stdout)
	layers, _ := filepath.Glob(s.StateDir + "/kept/v1/*/snapshot-*/layer-0.img")
	for _, layer := range layers {
		s.As(harness.Root).Host(testenv.RequireTool(t, "e2fsck"), "-fn", layer).OK()
	}
	if writer.Ended() || len(layers) != 3 {
		t.Errorf("the layers are %q, and the writer %v", layers, writer)
	}
}

func TestForksStartAlikeAndThenDiffer(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {sandboxes: 5}\ndisks: {size: 32MiB}"))
	dir := s.TempDir(harness.File{Name: "source", Content: "host\n"})
	box := s.Launch("--name", "dev", "--keep", "--image", imageArchive(t, imageSaying(t, "")), "--root", "--workspace", dir, "--allow", "a.test", "--label", "team=x")
	box.Sh("echo parent >/etc/word; chown 100:101 /etc/word; rm /bin/yes").OK()
	box.Supctl("allow", "b.test").OK()
	s.Supctl("fork", "dev", "-n", "5").WantCode(125).WantErr("sandboxes")
	wantKeptDirs(t, s, 1)

	ids := strings.Fields(s.Supctl("fork", "dev", "-n", "3").OK())
	box.Sh("echo later >/etc/word").OK()
	box.Teardown()
	for _, id := range ids {
		s.Sandbox(id).Sh("set -e; cat /etc/word source; stat -c %u:%g /etc/word; ! test -e /bin/yes; wget -qO/dev/null http://b.test/; echo " + id + " | tee /etc/word >source").
			WantOut("parent\nhost\n100:101\n")
	}
	s.Restart()
	for _, id := range ids {
		fork := s.Sandbox(id)
		fork.Supctl("start").OK()
		fork.Sh("cat /etc/word source; stat -c %u:%g /etc/word").WantOut(id + "\n" + id + "\n100:101\n")
	}
	if listed := s.List("--label", "team=x"); len(listed) != 3 || harness.ReadFile(t, dir+"/source") != "host\n" {
		t.Errorf("the forks are %v, and the host has %q", listed, harness.ReadFile(t, dir+"/source"))
	}
	s.Supctl("apply", ids[1]).OK()
	s.Host("cat", dir+"/source").WantOut(ids[1] + "\n")
}

func TestALongLineOfForksLosesNothing(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--disk", "16MiB")
	box.Sh(oneOfEach + aPipe()).OK()
	const generations = 19
	for n := range generations {
		box.Sh(fmt.Sprintf("echo %d >>hard; mv gone/* gone/%[1]d", n)).OK()
		next := s.Sandbox(box.Supctl("fork").OK())
		if n == generations-1 {
			next.Sh(describeFiles + "; cmp hard d/e/f").WantOut(box.Sh(describeFiles).Stdout)
		}
		box.Teardown()
		box = next
	}
	box.Sh("wc -l <d/e/f; ls gone").WantOut(fmt.Sprint(generations+1, "\n", generations-1, "\n"))
	if layers, _ := filepath.Glob(keptDir(s, box) + "/layer-*"); len(layers) != 2 {
		t.Errorf("the layers have not been flattened: %q", layers)
	}
}

func TestSnapshotTravelsThroughARegistry(t *testing.T) {
	registry := harness.StartRegistry(t, "registry.wild.test")
	for name, flags := range map[string][]string{"host": nil, "image": {"--image", imageArchive(t, imageSaying(t, "")), "--root"}} {
		from, to := imageSupervisor(t, ""), imageSupervisor(t, "").As(harness.Bob)
		box := from.Launch(append(flags, "--disk", "32MiB")...)
		box.Sh(oneOfEach + aPipe()).OK()
		describe := strings.ReplaceAll(describeFiles, " %u:%g", "")
		if name == "image" {
			box.Sh("chown -h 100:101 link hard; chmod 4755 hard; rm /bin/yes").OK()
			describe = describeFiles + "; ls /bin | wc -l"
		}
		want := box.Sh(describe).Stdout
		from.Supctl("snapshot", "save", box.ID, "ready").OK()
		reference := registry + "/team/" + name + ":v1"
		pushed := strings.TrimSpace(from.Supctl("snapshot", "push", "ready", reference).WantOutHas("@sha256:").Stdout)

		to.Supctl("snapshot", "pull", reference).WantOut(name + "\n")
		to.Supctl("snapshot", "pull", pushed, "again").OK()
		to.Supctl("images", "prune").OK()
		fork := to.Sandbox(to.Launch("--from", "again", "--disk", "16MiB").Supctl("fork").OK())
		fork.Sh(describe + "; echo more >>hard; cmp hard d/e/f").WantOut(want)
	}
	s, plain := imageSupervisor(t, ""), newImageRegistry(t, "plain.wild.test")
	s.Supctl("snapshot", "pull", plain.push("plain", imageSaying(t, ""))).WantCode(125).WantErr("no snapshot", "--image")
	wantKeptDirs(t, s, 0)
}
