package e2e

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// writeAsRoomComes writes a file of that many MiB, and waits whenever the disk is full.
func writeAsRoomComes(megabytes int) string {
	return fmt.Sprintf(`touch big; for try in $(seq 600); do
		left=$((%d * 1048576 - $(wc -c <big))); test $left = 0 && exit; head -c $left /dev/zero >>big 2>/dev/null || sleep 0.05; done; df -k .; ls -l big; exit 1`, megabytes)
}

func diskUsage(box harness.Sandbox) (used, free int) {
	u := harness.JSON[cordonv1.Usage](box.Supctl("stats", "-o", "json"))
	return int(u.GetDiskUsedBytes() >> 20), int((u.GetDiskTotalBytes() - u.GetDiskUsedBytes()) >> 20)
}

func TestDisksWithNoSizeShareTheirCallersRoomAsTheyNeedIt(t *testing.T) {
	s := harness.Start(t, smallState(t, 512), harness.Survivable(), harness.Config("disks: {max_size_per_caller: 350MiB}"))
	first := s.Launch("--keep")
	_, alone := diskUsage(first)
	if alone < 140 {
		t.Errorf("the first has %d MiB free", alone)
	}
	// This fits only if the first gives room back, and that grows again once this has gone.
	fixed := s.Launch("--disk", "250MiB")
	first.Sh("head -c 120M /dev/zero >big").WantFailure().WantErr("No space left")
	first.Sh("rm big").OK()
	fixed.Teardown()
	other, bounded := s.Launch("--keep"), s.Launch("--keep", "--max-disk", "32MiB")
	crashAndRestart(s)
	first.Sh(writeAsRoomComes(200)).OK()
	bounded.Sh("head -c 20M /dev/zero >big").OK()
	bounded.Sh("head -c 20M /dev/zero >more").WantFailure().WantErr("No space left")

	first.Sh("rm big; sync").OK()
	other.Sh(writeAsRoomComes(200)).OK()
	other.Sh("rm big; echo kept >f").OK()
	s.Supctl("snapshot", "save", other.ID, "small").OK()
	if size := harness.JSON[cordonv1.ListSnapshotsResponse](s.Supctl("snapshot", "ls", "-o", "json")).GetSnapshots()[0].GetSizeBytes(); size > diskOverhead {
		t.Errorf("a snapshot of one small file takes %d bytes", size)
	}
	s.Sh("cat f", "--from", "small").WantOut("kept\n")
	for _, box := range []harness.Sandbox{first, other, bounded} {
		box.Supctl("stop").OK()
	}
	s.As(harness.Root).Host(testenv.RequireTool(t, "e2fsck"), "-fn", keptDir(s, first)+"/disk.img").OK()
	s.Supctl("launch", "--max-disk", "32MiB").WantCode(125).WantErr("give keep")
}

func TestDisksThatShareRoomLoseNoWriteWhenTheHostFillsUp(t *testing.T) {
	s := harness.Start(t, smallState(t, 256))
	s.Launch("--keep")
	// With no supervisor, nothing gives the host room back or adds to a disk.
	const work = `until test -e /signal/go; do sleep 0.05; done
		yes data >>~/data; sync -f ~ && cksum <~/data >/signal/sum; touch /signal/done`
	signal := s.TempDir()
	box := s.Launch("--keep", "--mount", signal+":/signal:rw")
	box.Sh("cd; " + writeAsRoomComes(100)).OK()
	box.Sh("rm ~/big; sync").OK()
	box.Supctl("exec", "-d", "--", "sh", "-c", work).OK()
	s.Kill()
	free := fillState(t, s)
	harness.WriteFile(t, s.User, signal+"/go", "")
	testenv.Eventually(t, "the disk to be full", func() bool { return harness.Exists(signal + "/done") })
	free()
	s.PowerOff()
	s.Restart()
	box.Supctl("start").OK()
	sum := harness.ReadFile(t, signal+"/sum")
	if box.Sh("cksum <~/data").WantOut(sum); len(sum) < len("1 1000000\n") {
		t.Errorf("it wrote only %q", sum)
	}
}

// CORDON_TEST_KEPT sets how many. The host has 95 MiB for each, and the config is the default.
func TestManyKeptSandboxesFitAndEachCanWrite(t *testing.T) {
	count, err := strconv.Atoi(cmp.Or(os.Getenv("CORDON_TEST_KEPT"), "24"))
	harness.Check(t, err)
	s := harness.Start(t, smallState(t, count*95))
	c, image := s.Client(), imageArchive(t, imageSaying(t, ""))
	var boxes []harness.Sandbox
	var took []time.Duration
	for range count {
		began := time.Now()
		box, err := c.Launch(harness.Context(t), &cordonv1.Spec{
			Keep: true, Image: &cordonv1.Image{Source: image, Root: true}, Network: &cordonv1.Network{Allow: []string{"a.test"}},
		})
		if err != nil {
			t.Fatalf("after %d: %v", len(boxes), err)
		}
		boxes, took = append(boxes, s.Sandbox(box.ID())), append(took, time.Since(began))
	}
	for _, box := range boxes {
		box.Sh("head -c 1048576 /dev/zero >/f && sync /f").OK()
	}
	_, free := diskUsage(boxes[count-1])
	boxes[count-1].Sh(writeAsRoomComes(150)).OK()
	median := func(times []time.Duration) time.Duration { return slices.Sorted(slices.Values(times))[len(times)/2] }
	t.Logf("%d run. Median launch: %v for the first ten, %v for the last ten. The last had %d MiB free. The supervisor has %+v",
		len(s.List()), median(took[:10]), median(took[count-10:]), free, s.Footprint())
	for _, box := range boxes {
		box.Teardown()
	}
}

func TestNoTenantTakesAllOfItsCallersRoom(t *testing.T) {
	s := harness.Start(t, smallState(t, 1024), harness.Survivable(), harness.Config("disks: {max_size_per_caller: 600MiB}"))
	const label = "cordon/tenant"
	_, err := s.Client().CreateVolume(harness.Context(t), &cordonv1.CreateVolumeRequest{Name: "data", SizeBytes: 128 << 20, Labels: map[string]string{label: "greedy"}})
	harness.Check(t, err)
	greedy := s.Launch("--keep", "--label", label+"=greedy", "--volume", "data:/data")
	greedy.Sh(writeAsRoomComes(60)).OK()
	_, err = s.Client().Sandbox(greedy.ID).SaveSnapshotWith(harness.Context(t), &cordonv1.SaveSnapshotRequest{Name: "copy", Labels: map[string]string{label: "greedy"}})
	harness.Check(t, err)
	crashAndRestart(s)
	// With the volume and the snapshot, and what the filesystems need, this is seven eighths of the room.
	greedy.Sh(writeAsRoomComes(260)).OK()
	greedy.Sh("for try in $(seq 40); do cat /dev/zero >>big 2>/dev/null; sleep 0.05; done").OK()

	s.Supctl("launch", "--disk", "56MiB", "--label", label+"=greedy").WantCode(125).WantErr("there is no room")
	s.Sh("head -c 32M /dev/zero >big", "--disk", "56MiB", "--label", label+"=modest").OK()
}
