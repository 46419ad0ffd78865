package rootfs

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/passwd"
	"github.com/cordon/cordon/internal/model/rootplan"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func testPlan() rootplan.Plan {
	return rootplan.Plan{
		Account:  rootplan.Account{Name: "ada", UID: 1234, Groups: []rootplan.Group{{Name: "staff", GID: 5678}}, Home: "/home/ada"},
		Hostname: "box", Resolver: "127.0.0.53", PrivateBytes: 8 << 20,
	}
}

func TestEtcHasTheWorkloadsAccountFirstAndNoPasswordHashes(t *testing.T) {
	files := etcFiles(testPlan(), passwd.System("root:x:0:0::/root:/bin/zsh\ndb:x:7:7::/db:/bin/sh\n", "root:x:0:\ndb:x:7:db\n", ""))
	for name, want := range map[string]string{
		"passwd":      "ada:x:1234:5678::/home/ada:/bin/sh\n" + rootPasswd + "db:x:7:7::/db:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n",
		"group":       "staff:x:5678:ada\nroot:x:0:\ndb:x:7:db\nnogroup:x:65534:\n",
		"resolv.conf": "nameserver 127.0.0.53\n",
		"shadow":      "", "shadow-": "", "gshadow": "", "gshadow-": "",
	} {
		if got, ok := files[name]; got != want || !ok {
			t.Errorf("/etc/%s is %q (present: %v), want %q", name, got, ok, want)
		}
	}
}

func TestAnImagesAccountsAreReadOnlyFromARegularFileInTheImage(t *testing.T) {
	outside := t.TempDir() + "/passwd"
	must(t, os.WriteFile(outside, []byte("the host's\n"), 0o644))
	for name, c := range map[string]struct {
		create func(passwd string) error
		want   string
	}{
		"a file":             {func(passwd string) error { return os.WriteFile(passwd, []byte("own\n"), 0o644) }, "own\n"},
		"a link within":      {func(passwd string) error { return os.Symlink("/real", passwd) }, "real\n"},
		"a link to the host": {func(passwd string) error { return os.Symlink(outside, passwd) }, rootPasswd},
		"a link that climbs": {func(passwd string) error { return os.Symlink(strings.Repeat("../", 20)+outside, passwd) }, rootPasswd},
		"a loop":             {func(passwd string) error { return os.Symlink("passwd", passwd) }, rootPasswd},
		"a FIFO":             {func(passwd string) error { return unix.Mkfifo(passwd, 0o644) }, rootPasswd},
	} {
		files, err := etcOfImage(t, c.create)
		if want := accountFiles(testPlan().Account)["passwd"] + c.want; err != nil || files["passwd"] != want {
			t.Errorf("%s: got %q, %v; want %q", name, files["passwd"], err, want)
		}
	}
	_, err := etcOfImage(t, func(passwd string) error { return os.WriteFile(passwd, make([]byte, maxAccountFile+1), 0o644) })
	if target, ok := errors.AsType[*rootplan.TargetError](err); !ok || target.Field != "spec.image" {
		t.Errorf("a file over the limit: %v", err)
	}
}

func etcOfImage(t *testing.T, createPasswd func(string) error) (map[string]string, error) {
	t.Helper()
	dir := t.TempDir()
	must(t, os.Mkdir(dir+"/etc", 0o755), os.WriteFile(dir+"/real", []byte("real\n"), 0o644), createPasswd(dir+"/etc/passwd"))
	image, err := os.Open(dir)
	must(t, err)
	defer image.Close()
	plan := testPlan()
	plan.Image = &rootplan.Image{}
	return imageEtcFiles(plan, image)
}

func TestDirectoriesAboveTheWorkspaceStayRootsExceptForCaches(t *testing.T) {
	for _, c := range []struct {
		workspace, dir string
		want           bool
	}{
		{"/home/ada/src/app", "/home/ada/src", true},
		{"/home/ada/src/app", "/home/ada/sr", false},
		{"/home/ada/src/app", "/home/ada/other", false},
		{"/home/ada/.cache/app", "/home/ada/.cache", false},
		{"/home/ada/go/app", "/home/ada/go", false},
	} {
		if got := (attacher{account: testPlan().Account, workspace: c.workspace}).isAboveWorkspace(c.dir); got != c.want {
			t.Errorf("%s, with the workspace at %s: got %v", c.dir, c.workspace, got)
		}
	}
}
