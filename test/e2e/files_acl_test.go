package e2e

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/test/harness"
)

const accessACL = "system.posix_acl_access"

// aclForBob lets the owner and Bob read and write, and shuts out the group and others.
func aclForBob(t *testing.T) []byte {
	type entry struct {
		Tag, Permissions uint16
		ID               uint32
	}
	const owner, user, group, mask, other, noID = 1, 2, 4, 0x10, 0x20, 1<<32 - 1
	acl, err := binary.Append([]byte{2, 0, 0, 0}, binary.LittleEndian,
		[]entry{{owner, 6, noID}, {user, 6, harness.Bob.UID}, {group, 0, noID}, {mask, 6, noID}, {other, 0, noID}})
	harness.Check(t, err)
	return acl
}

func TestReplacedFileKeepsItsACLAndItsAttributes(t *testing.T) {
	s, acl, got := harness.Start(t), aclForBob(t), make([]byte, 256)
	dir := s.TempDir(harness.File{Name: "shared"}, harness.File{Name: "plain"})
	harness.Check(t, errors.Join(unix.Setxattr(dir+"/shared", accessACL, acl, 0), unix.Setxattr(dir, "system.posix_acl_default", acl, 0)))
	b := filesLaunch(t, s.In(dir), "--workspace", dir)
	harness.Check(t, b.write("shared", "first", client.Attributes(map[string][]byte{"kept": []byte("1"), "given": []byte("1"), "e2b.note": []byte("1")})))
	harness.Check(t, b.write("shared", "second", client.Attributes(map[string][]byte{"given": []byte("2")})))
	b.wantSkipped(nil, batchFile("shared", "third"), batchFile("plain", "new"))

	if n, err := unix.Getxattr(dir+"/shared", accessACL, got); err != nil || !bytes.Equal(got[:n], acl) {
		t.Errorf("the ACL is %x (%v), want %x", got, err, acl)
	}
	if _, err := unix.Getxattr(dir+"/plain", accessACL, got); !errors.Is(err, unix.ENODATA) {
		t.Errorf("a file with no ACL has got its directory's: %v", err)
	}
	info, err := b.api.Stat(b.ctx, "shared")
	if got := fmt.Sprintf("%s", info.GetAttributes()); err != nil || got != "map[given:2 kept:1]" {
		t.Errorf("the attributes are %s (%v)", got, err)
	}
	b.Sh("stat -c %a shared plain; cat shared").WantOut("660\n644\nthird")
}

func TestReplacedFileIsItsOwnersAloneIfItsACLCannotBeKept(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "plain"}, harness.File{Name: "roots"})
	harness.Check(t, errors.Join(unix.Setxattr(dir+"/plain", accessACL, aclForBob(t), 0), unix.Setxattr(dir+"/roots", accessACL, aclForBob(t), 0)))
	b := filesLaunchWithUsers(t, s, "--mount", dir+":/m:rw", "--unguarded")
	// A call as root is made in a user namespace, which has no id for Bob.
	harness.Check(t, errors.Join(b.write("/m/plain", "new"), b.as("root").write("/m/roots", "new")))
	s.In(dir).Host("sh", "-c", "stat -c %a plain roots; cat roots").WantOut("660\n600\nnew")
}

// wantACL compares a file's mode and ACL, which is nil for none.
func wantACL(t *testing.T, name string, mode os.FileMode, acl []byte) {
	t.Helper()
	info, err := os.Stat(name)
	harness.Check(t, err)
	got := make([]byte, 256)
	n, _ := unix.Getxattr(name, accessACL, got)
	if got = got[:max(n, 0)]; info.Mode().Perm() != mode || !bytes.Equal(got, acl) {
		t.Errorf("%s has the mode %o and the ACL %x, want %o and %x", name, info.Mode().Perm(), got, mode, acl)
	}
}

func TestAppliedFileKeepsItsACLAndItsAttributes(t *testing.T) {
	b, acl := newCowBed(t, harness.Start(t).Caller, "echo old | tee shared >plain"), aclForBob(t)
	harness.Check(t, errors.Join(unix.Setxattr(b.dir+"/shared", accessACL, acl, 0), unix.Setxattr(b.dir+"/shared", "user.tag", []byte("red"), 0),
		unix.Setxattr(b.dir, "system.posix_acl_default", acl, 0)))
	b.launch("echo new | tee shared >plain").box.Supctl("apply").OK()
	wantACL(t, b.dir+"/shared", 0o660, acl)
	wantACL(t, b.dir+"/plain", 0o644, nil)
	tag := make([]byte, 3)
	if _, err := unix.Getxattr(b.dir+"/shared", "user.tag", tag); err != nil || string(tag) != "red" || b.onHost("cat shared") != "new" {
		t.Errorf("the attribute is %q (%v), and the content %q", tag, err, b.onHost("cat shared"))
	}
}

func TestUndoBringsFilesBackWithTheirACLs(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	user, _, dir := agentProject(harness.Start(t), harness.File{Name: "edited", Content: "old"}, harness.File{Name: "gone/file", Content: "old"})
	acl, names := aclForBob(t), []string{"/edited", "/gone/file"}
	for _, name := range append(names, "/gone") {
		harness.Check(t, unix.Setxattr(dir+name, accessACL, acl, 0))
	}
	harness.Check(t, os.Chmod(dir+"/gone", 0o760))
	user.Supctl("shell", "--", "-c", "echo new >edited; rm -r gone").WantCode(0)
	user.Supctl("undo").WantCode(0)
	for _, name := range names {
		wantACL(t, dir+name, 0o660, acl)
	}
	acl[6] = 7 // The owner's rights.
	wantACL(t, dir+"/gone", 0o760, acl)
}

func TestFileThatTheGuardCopiesKeepsItsACL(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s, acl := harness.Start(t), aclForBob(t)
	dir := s.TempDir(harness.File{Name: "linked", Content: "old\n"})
	harness.Check(t, errors.Join(unix.Setxattr(dir+"/linked", accessACL, acl, 0), os.Link(dir+"/linked", dir+"/other")))
	s.Sh("echo new >>linked; cat linked other", "--workspace", dir).WantOut("old\nnew\nold\n")
	wantACL(t, dir+"/linked", 0o660, acl)
}
