package disk

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
	"github.com/cordon/cordon/test/testenv"
)

// A write to a block that is not reserved would make the image take more of the host.
func TestNothingThatFillsASharedDiskTakesMoreOfTheHost(t *testing.T) {
	testenv.RequireRoot(t)
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	l := Lasting(t.TempDir())
	mount, err := l.mountWithin(16<<30, 2*tableInodes-100, 8<<20)
	must(err)
	defer mount.Close()
	held := func() int64 { _, held := l.Sizes(); return held }
	if most := overhead(16<<30, 2) + 8<<20; held() > most {
		t.Fatalf("it takes %d bytes; want at most %d", held(), most)
	}
	files := 0
	for round, change := range []func(*Image) error{
		func(i *Image) error { return i.grant(mount, 200<<20) },
		func(i *Image) error {
			return errors.Join(os.Remove(Within(mount, "data0")), SyncFilesystem(fdPath(mount)), i.withhold(mount, 190<<20))
		},
		func(i *Image) error { return i.grant(mount, 20<<20) },
	} {
		must(withImage(string(l), change))
		before := held()
		// ext4 spreads top directories over the groups.
		for err = nil; err == nil && round == 1; files++ {
			if dir := Within(mount, fmt.Sprint(files/200)); files%200 == 0 {
				err = os.Mkdir(dir, 0o700)
			} else {
				err = unix.Mknod(fmt.Sprint(dir, "/", files), unix.S_IFREG, 0)
			}
		}
		switch round {
		case 1:
			must(os.Remove(Within(mount, "0/2")))
		case 2:
			must(os.Remove(Within(mount, "0/1")))
		}
		data, err := os.Create(Within(mount, fmt.Sprint("data", round)))
		must(err)
		for chunk := make([]byte, 1<<20); err == nil; {
			_, err = data.Write(chunk)
		}
		info, _ := data.Stat()
		must(errors.Join(data.Sync(), data.Close()))
		must(withTop(mount, func(top int) error {
			return errors.Join(unix.Syncfs(top), unix.IoctlSetPointerInt(top, checkpointRequest, 0))
		}))
		// The host's own record of the image's extents may take a few blocks.
		if grown := held() - before; !errors.Is(err, unix.ENOSPC) || info.Size() < 8<<20 || grown > 8*ext4.BlockSize {
			t.Errorf("round %d wrote %d bytes until %v, and the image grew by %d", round, info.Size(), err, grown)
		}
	}
	if files < 2*tableInodes-100 || files > 2*tableInodes || held() > 80<<20 {
		t.Errorf("it held %d files, and takes %d bytes", files, held())
	}
	must(l.Shrink(mount))
	if out, err := exec.Command(testenv.RequireTool(t, "e2fsck"), "-fn", imagePath(string(l))).CombinedOutput(); err != nil {
		t.Errorf("e2fsck: %v\n%.2000s", err, out)
	}
}

func TestSharesLetTheFirstDiskWriteGigabytesAndFiveHundredFit(t *testing.T) {
	const size = 16 << 30
	s := shares{spare: 45e9 / 4 * 3}
	for s.disks = 1; s.disks <= 500; s.disks++ {
		s.busy = s.disks
		tables := s.tables(size)
		if free := s.free(true, 0); s.disks == 1 && (free < 4<<30 || tables < size/ext4.GroupSize) || tables*tableInodes < 64<<10 {
			t.Fatalf("disk %d has %d bytes free, and %d tables", s.disks, free, tables)
		}
		if s.disks&(s.disks-1) == 0 {
			t.Logf("disk %d holds %d files, and has %d MiB free", s.disks, tables*tableInodes, s.free(true, 0)>>20)
		}
		if s.spare -= overhead(size, tables); s.spare < s.disks*leastShare {
			t.Fatalf("there is no room for disk %d", s.disks)
		}
	}
	t.Logf("%d MiB are left to share", s.spare>>20)
}
