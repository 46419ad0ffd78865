package gitpush

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/testenv"
)

// A repository is one that real git has made.
type repository struct {
	t   testing.TB
	dir string
}

func (r repository) sh(script string) string {
	r.t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = r.dir, []string{"PATH=/usr/bin:/bin", "GIT_CONFIG_NOSYSTEM=1", "GIT_AUTHOR_NAME=a", "GIT_AUTHOR_EMAIL=a@a.test", "GIT_COMMITTER_NAME=a", "GIT_COMMITTER_EMAIL=a@a.test"}
	out, err := cmd.Output()
	if err != nil {
		r.t.Fatalf("%s: %v", script, err)
	}
	return string(out)
}

// newRepository has 20 commits so alike that git packs them as deltas.
func newRepository(t testing.TB, format string) repository {
	testenv.RequireTool(t, "/usr/bin/git")
	r := repository{t, t.TempDir()}
	r.sh("git init -qb main --object-format=" + format + `; for n in $(seq 20); do echo $n >f; git add f; git commit -qm "$(seq 400) $n"; done`)
	return r
}

// push returns what git would send to move main from one revision to another, with the commits since base.
func (r repository) push(from, to, base, flags string) []byte {
	ids := strings.Fields(r.sh("git rev-parse " + from + " " + to))
	head := appendPacket(appendPacket(nil, fmt.Appendf(nil, "%s %s refs/heads/main\x00 report-status", ids[0], ids[1])), nil)
	return append(head, r.sh("printf '%s\\n' "+to+" ^"+base+" | git pack-objects -q --revs --stdout "+flags)...)
}

func (r repository) uploadPack(request []byte) (io.ReadCloser, error) {
	cmd := exec.Command("/usr/bin/git", "-c", "uploadpack.allowAnySHA1InWant=true", "upload-pack", "--stateless-rpc", r.dir)
	cmd.Stdin = bytes.NewReader(request)
	out, err := cmd.Output()
	return io.NopCloser(bytes.NewReader(out)), err
}

func forward(sent []byte, server UploadPack) ([]byte, error) {
	var out bytes.Buffer
	in := bufio.NewReader(bytes.NewReader(sent))
	p, err := Read(in)
	if err == nil {
		err = p.Check([]string{"main"})
	}
	if err == nil {
		err = p.Forward(&out, in, server)
	}
	return out.Bytes(), err
}

func noServer([]byte) (io.ReadCloser, error) { return nil, errors.New("there is no server") }

func TestAFastForwardPassesWholeAndAForcedPushLacksItsChecksum(t *testing.T) {
	for _, format := range []string{"sha1", "sha256"} {
		r := newRepository(t, format)
		if deltas := r.sh("git repack -qadf; git verify-pack -v .git/objects/pack/*.idx | awk '$2 == \"commit\" && NF == 7' | wc -l"); deltas == "0\n" {
			t.Fatal("no commit is a delta")
		}
		for _, c := range []struct {
			from, to, base, flags string
			server                UploadPack
			passes                bool
		}{
			{"@~19", "@", "@~19", "", noServer, true},
			{"@~19", "@", "@~19", "--delta-base-offset", noServer, true},
			{"@~19", "@", "@~5", "", r.uploadPack, true},
			{"@~19", "@", "@", "", r.uploadPack, true},
			{"@~19", "@", "@~5", "", noServer, false},
			{"@", "@~1", "@~5", "", r.uploadPack, false},
		} {
			sent := r.push(c.from, c.to, c.base, c.flags)
			got, err := forward(sent, c.server)
			_, refused := errors.AsType[*Refusal](err)
			if c.passes && (err != nil || !bytes.Equal(got, sent)) || !c.passes && (!refused || len(got) > len(sent)-20) {
				t.Errorf("%s %+v: passed %d of %d bytes: %v", format, c, len(got), len(sent), err)
			}
		}
	}
}

func TestOnlyReadsHaveTheCredentialUntilAPushIsGranted(t *testing.T) {
	for request, reads := range map[string]bool{
		"GET /info/refs?service=git-upload-pack": true, "POST /git-upload-pack": true, "GET /info/lfs/objects/00": true, "POST /info/lfs/locks/verify": true,
		`POST /info/lfs/objects/batch {"operation":"download"}`: true, `POST /info/lfs/objects/batch {"operation":"upload"}`: false,
		`POST /info/lfs/objects/batch {"operation":"upload","Operation":"download"}`: false, "POST /info/lfs/git-upload-pack": false,
		"GET /info/refs?service=git-receive-pack": false, "POST /git-receive-pack": false, "PUT /info/lfs/objects/00": false,
	} {
		f := append(strings.Fields(request), "")
		r, body := httptest.NewRequest(f[0], "/app.git"+f[1], nil), func(int) ([]byte, error) { return []byte(f[2]), nil }
		if off, on := CheckRequest(r, nil, body), CheckRequest(r, []string{"x"}, body); (off == nil) != reads || on != nil {
			t.Errorf("%s: %v without a grant, and %v with one", request, off, on)
		}
	}
}

func FuzzWhatPassesIsUnchangedAndMovesOnlyAGrantedBranch(f *testing.F) {
	r := newRepository(f, "sha1")
	f.Add(r.push("@~3", "@", "@~3", "--delta-base-offset"))
	f.Add(r.push("@", "@~1", "@~3", ""))
	f.Add([]byte("0000"))
	f.Fuzz(func(t *testing.T, sent []byte) {
		got, err := forward(sent, noServer)
		// The hexadecimal digits of a length may change their case.
		if len(got) > len(sent) || !slices.EqualFunc(sent[:len(got)], got, func(a, b byte) bool { return a == b || 'A' <= a && a <= 'F' && b == a+'a'-'A' }) {
			t.Fatalf("%q became %q", sent, got)
		}
		for in := bytes.NewReader(got); err == nil; {
			line, err := readPacket(in)
			if line == nil || err != nil {
				break
			}
			text, _, _ := strings.Cut(strings.TrimSuffix(string(line), "\n"), "\x00")
			if !strings.HasPrefix(text, "shallow ") && (!strings.HasSuffix(text, " refs/heads/main") || isZero(strings.Fields(text)[1])) {
				t.Fatalf("%q passed", line)
			}
		}
	})
}

func FuzzADeltaMakesNoMoreThanItsLimit(f *testing.F) {
	f.Add([]byte("base"), []byte("\x04\x06\x90\x04\x02ab"))
	f.Fuzz(func(t *testing.T, base, delta []byte) {
		if got := applyDelta(base, delta, 100); len(got) > 100 {
			t.Fatalf("%d bytes", len(got))
		}
	})
}
