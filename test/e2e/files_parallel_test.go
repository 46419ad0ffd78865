package e2e

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/test/harness"
)

func TestParallelCopiesWaitAtTheLimitOnFileCalls(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {file_calls: 4}"))
	box, host := s.Launch(), s.In(s.TempDir())
	host.Host("sh", "-ec", `mkdir src; for i in $(seq 8); do seq $i 5000 >src/$i; done
		for i in $(seq 12); do (supctl cp src $0:/tmp/$i && supctl cp $0:/tmp/$i back$i && diff -r src back$i && echo ok) & done; wait`, box.ID).
		WantOut(strings.Repeat("ok\n", 12))
}

func TestFileCallsThatFeedEachOtherDoNotDeadlockAtTheLimit(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {file_calls: 2}"))
	b := filesLaunch(t, s.Caller)
	// More than the buffers between a read and a write can hold.
	b.Sh("seq 1000000 >/tmp/big").OK()
	s.Host("sh", "-c", `for i in $(seq 6); do supctl cp $0:/tmp/big - | supctl cp - $0:/tmp/piped$i & done; wait`, b.ID).OK()

	// These share one connection.
	var copies errgroup.Group
	for i := range 6 {
		copies.Go(func() error {
			from, err := b.api.ReadFile(b.ctx, "/tmp/big")
			if err != nil {
				return err
			}
			defer from.Close()
			_, err = b.api.WriteFile(b.ctx, fmt.Sprint("/tmp/copied", i), from)
			return err
		})
	}
	harness.Check(t, copies.Wait())
	b.Sh("for f in /tmp/piped* /tmp/copied*; do cmp /tmp/big $f && echo; done | wc -l").WantOut("12\n")
}

func TestFileCallThatWaitsEndsWithItsSandbox(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {file_calls: 1}"))
	busy, ending := filesLaunch(t, s.Caller), filesLaunch(t, s.Caller)
	finish := busy.stallWrite(busy.ctx, "f")
	content, feed := io.Pipe()
	var waiting errgroup.Group
	waiting.Go(func() error {
		_, err := ending.api.WriteFile(ending.ctx, "f", content)
		return err
	})
	_, err := io.Copy(feed, bytes.NewReader(make([]byte, 512<<10)))
	harness.Check(t, err)
	harness.Check(t, feed.Close())
	ending.Teardown()
	filesWantError(t, waiting.Wait(), client.ErrSandboxNotRunning, "torn down")
	harness.Check(t, finish())
}

// makeSparse makes two files of 64 MiB with holes, and one of zeros without.
const makeSparse = `truncate -s 64M empty holes; echo data | dd of=holes bs=1M seek=20 conv=notrunc 2>/dev/null; head -c 1M /dev/zero >full`

// checkSparse fails unless the files of makeSparse have their content, and take the space that they did.
const checkSparse = `; mkdir want; (cd want; ` + makeSparse + `); for f in empty holes full; do cmp $f want/$f; done
	[ $(stat -c %b empty) -lt 64 ]; [ $(stat -c %b holes) -lt 64 ]; [ $(stat -c %b full) -ge 2048 ]; rm -r want`

func TestCopyKeepsHolesBothWays(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // It counts holes among the blocks of a file.
	s := harness.Start(t)
	box, host := s.Launch(), s.In(s.TempDir())
	host.Host("sh", "-ec", "mkdir src; cd src; "+makeSparse).OK()
	host.Supctl("cp", "src", box.ID+":/tmp/in").OK()
	box.Sh("set -e; cd /tmp/in" + checkSparse).OK()
	host.Supctl("cp", box.ID+":/tmp/in", "back").OK()
	host.Host("sh", "-ec", "cd back"+checkSparse).OK()
}

func TestCopyOutLeavesOutTheSandboxsStandInsWhateverLinkLeadsToThem(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "conf/key", Content: "secret"}, harness.File{Name: "conf/plain", Content: "plain"})
	box := s.Launch("--workspace", dir, "--hide", "conf/key")
	box.Sh("ln -s /workspace /tmp/top; ln -s ../tmp/top/conf /tmp/conf; ln -s conf/key /tmp/key").OK()
	for _, src := range []string{"conf/.", "/workspace/conf/.", "/tmp/top/conf/.", "/tmp/conf/."} {
		out := s.TempDir(harness.File{Name: "key", Content: "secret"})
		s.Supctl("cp", box.ID+":"+src, out).WantCode(0).WantErr("hidden from the sandbox")
		s.In(out).Host("cat", "key", "plain").WantOut("secretplain")
	}
	s.Supctl("cp", "-L", box.ID+":/tmp/key", s.TempDir()).WantCode(125).WantErr("empty stand-in")
	s.Supctl("cp", box.ID+":/tmp/key", s.TempDir()).WantCode(0)
}

func TestCopyOutDoesNotReplaceKeysByTheirPlaceholders(t *testing.T) {
	s := harness.Start(t)
	env := harness.File{Name: ".env", Content: "KEY=" + routeSecret + "\n"}
	key := s.TempDir(harness.File{Name: "key", Content: routeSecret}) + "/key"
	box := s.Launch("--workspace", s.TempDir(env, harness.File{Name: ".env.plain", Content: "new\n"}), "--route", "name=api,url=https://a.test,file="+key)

	out := s.TempDir(env, harness.File{Name: ".env.plain", Content: "old\n"})
	for _, src := range []string{".", ".env"} {
		s.Supctl("cp", box.ID+":"+src, out).WantCode(125).WantErr(".env: ", "would replace a key")
		s.In(out).Host("sh", "-c", "cat .env .env.plain; ls -A").WantOut(env.Content + "new\n.env\n.env.plain\n")
	}
	// A first copy has no key to lose, and nor has the next.
	out = s.TempDir()
	for range 2 {
		s.Supctl("cp", box.ID+":.", out).OK()
	}
	s.In(out).Host("cat", ".env").WantOut("KEY=cordon-placeholder\n")
}
