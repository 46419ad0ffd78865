package caller

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/cordon/cordon/test/testenv"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// openDir returns a directory that any user can search.
func openDir(t *testing.T) string {
	testenv.RequireRoot(t)
	dir := t.TempDir()
	must(t, os.Chmod(filepath.Dir(dir), 0o755), os.Chmod(dir, 0o755))
	return dir
}

func open(id Identity, sharedRoots []string, distrust, path string) error {
	return id.WithOpener(sharedRoots, func(o *Opener) error {
		if distrust != "" {
			info, err := os.Stat(distrust)
			if err != nil {
				return err
			}
			o.Distrust(info)
		}
		file, _, err := o.Open(path)
		if err != nil {
			return err
		}
		return file.Close()
	})
}

func TestPathsOpenWithTheCallersRightsAndNoMore(t *testing.T) {
	dir := openDir(t)
	must(t, os.MkdirAll(dir+"/closed/inner", 0o750), os.Chown(dir+"/closed", 1001, 50))
	for _, c := range []struct {
		id   Identity
		want error
	}{
		{Identity{UID: 1001, GID: 1001}, nil},
		{Identity{UID: 1002, GID: 1002}, fs.ErrPermission},
		{Identity{UID: 1002, GID: 1002, Groups: []uint32{7, 50}}, nil},
		{Identity{UID: 1002, GID: 1002, Admin: true}, fs.ErrPermission},
		{Identity{}, fs.ErrPermission},
		{Identity{Admin: true}, nil},
	} {
		if err := open(c.id, nil, "", dir+"/closed/inner"); !errors.Is(err, c.want) {
			t.Errorf("%+v: got %v, want %v", c.id, err, c.want)
		}
	}
	if _, err := os.Stat(dir + "/closed/inner"); err != nil {
		t.Errorf("this process has lost its own rights: %v", err)
	}
}

func TestTheSupervisorsOwnDescriptorsCannotBeNamed(t *testing.T) {
	dir := openDir(t)
	held, err := os.Open(dir)
	must(t, err)
	defer held.Close()
	user := Identity{UID: 1001, GID: 1001}
	must(t, open(user, nil, "", dir))
	for _, path := range []string{fmt.Sprintf("/proc/self/fd/%d", held.Fd()), "/proc/self/root" + dir, "/proc/self"} {
		if open(user, nil, "", path) == nil {
			t.Errorf("opened %s", path)
		}
	}
}

func TestALinkIsNotFollowedInAWorkspaceNorOutOfASharedRoot(t *testing.T) {
	dir := openDir(t)
	must(t, os.MkdirAll(dir+"/ws/real", 0o755), os.Mkdir(dir+"/secret", 0o755), os.Mkdir(dir+"/ws2", 0o755), os.Symlink("ws", dir+"/alias"),
		os.Symlink("real", dir+"/ws/inside"), os.Symlink("../secret", dir+"/ws/up"), os.Symlink(dir+"/secret", dir+"/ws/absolute"))
	user := Identity{UID: 1001, GID: 1001}
	for _, c := range []struct {
		path           string
		planted, share error
	}{
		{"ws", nil, nil},
		{"ws/real", nil, nil},
		{"ws/inside", ErrForbidden, nil},
		{"ws/up", ErrForbidden, ErrForbidden},
		{"ws/absolute", ErrForbidden, ErrForbidden},
		{"alias/up", ErrForbidden, ErrForbidden},
		{"ws2", nil, ErrForbidden},
		{"missing", fs.ErrNotExist, ErrForbidden},
	} {
		path := dir + "/" + c.path
		if err := open(user, nil, dir+"/ws", path); !errors.Is(err, c.planted) {
			t.Errorf("%s with a distrusted workspace: got %v, want %v", c.path, err, c.planted)
		}
		if err := open(user, []string{dir + "/ws"}, "", path); !errors.Is(err, c.share) {
			t.Errorf("%s with a shared root: got %v, want %v", c.path, err, c.share)
		}
	}
	must(t, open(user, nil, "", dir+"/ws/up"))
}

func TestAPeerIsWhoTheKernelSays(t *testing.T) {
	path := openDir(t) + "/s"
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	must(t, err, os.Chmod(path, 0o666))
	defer listener.Close()
	// More groups than the first buffer holds.
	want := Identity{UID: 1001, GID: 1002}
	for g := range uint32(100) {
		want.Groups = append(want.Groups, 2000+g)
	}
	must(t, want.do(func() error {
		conn, err := net.Dial("unix", path)
		if err != nil {
			return err
		}
		return conn.Close()
	}))
	conn, err := listener.AcceptUnix()
	must(t, err)
	defer conn.Close()
	if got, err := Identify(conn); err != nil || fmt.Sprint(got.Identity) != fmt.Sprint(want) || got.NetNS == 0 {
		t.Errorf("got %+v, %v", got, err)
	}
}
