package e2e

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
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
