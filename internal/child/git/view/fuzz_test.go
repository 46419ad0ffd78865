package view

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

// fuzzTree is a directory in whose files' text "@" stands for its own path.
type fuzzTree string

func (tree fuzzTree) put(t testing.TB, files map[string]string) {
	t.Helper()
	for name, text := range files {
		name = filepath.Join(string(tree), name)
		text = strings.ReplaceAll(text, "@", string(tree))
		if err := errors.Join(os.MkdirAll(filepath.Dir(name), 0o700), os.WriteFile(name, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
}

func (tree fuzzTree) dir(t testing.TB, name string) gitdir.Dir {
	t.Helper()
	file, err := os.Open(filepath.Join(string(tree), name))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = file.Close() })
	return gitdir.Dir{File: file}
}

// supervisor returns a connection on which any directory of the tree is opened.
func (tree fuzzTree) supervisor(t testing.TB) *ipc.Conn {
	t.Helper()
	limits := ipc.Limits{Bytes: ipc.MaxBytes, Files: 1}
	near, peer, err := ipc.Pair(limits)
	if err != nil {
		t.Fatal(err)
	}
	defer peer.Close()
	fd, dupErr := unix.Dup(int(peer.Fd()))
	far, err := ipc.FromFD(fd, limits)
	if err := errors.Join(dupErr, err); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	go func() {
		defer far.Close()
		for {
			var asked gitmsg.Reply
			if _, err := far.Recv(&asked); err != nil {
				return
			}
			if !spec.Within(string(tree), asked.Open.Path) {
				_ = far.Send(gitmsg.Opened{Error: "outside the tree"})
			} else if dir, err := os.OpenFile(asked.Open.Path, unix.O_DIRECTORY, 0); err != nil {
				_ = far.Send(gitmsg.Opened{Error: err.Error()})
			} else {
				_, _ = far.Send(gitmsg.Opened{Path: asked.Open.Path, Dir: 1}, dir), dir.Close()
			}
		}
	}()
	return near
}

func FuzzPlantedPointersLeadToNoOtherRepository(f *testing.F) {
	const head = "ref: refs/heads/main\n"
	tree := fuzzTree(f.TempDir())
	// ws is a worktree of home. Nothing in other belongs to it.
	tree.put(f, map[string]string{
		"home/HEAD": head, "home/objects/x": "", "home/worktrees/w/HEAD": head,
		"home/worktrees/w/gitdir": "@/ws/.git\n", "home/worktrees/w/commondir": "../..\n",
		"other/HEAD": head, "other/objects/x": "", "other/config": "[core]\nworktree = ../ws2\n", "other/worktrees/w/HEAD": head,
		"other/worktrees/w/gitdir": "@/ws2/.git\n", "other/worktrees/w/commondir": "../..\n",
		"ws/p/HEAD": head, "ws/p/objects/x": "", "ws/p/worktrees/w/HEAD": head, "ws/worktrees/w/HEAD": head,
	})
	p := preparer{Prepare: gitmsg.Prepare{Path: string(tree) + "/ws", Source: string(tree) + "/ws"}, supervisor: tree.supervisor(f), workspace: tree.dir(f, "ws")}
	locate := func(t testing.TB, pointer, back, common, config string) (string, error) {
		tree.put(t, map[string]string{
			"ws/.git": pointer, "ws/p/config": config, "ws/p/worktrees/w/gitdir": back, "ws/p/worktrees/w/commondir": common,
			"ws/worktrees/w/gitdir": back, "ws/worktrees/w/commondir": common,
		})
		fresh := p
		s, err := fresh.locate(".", 0)
		if err != nil {
			return "", err
		}
		_, _ = s.own.Close(), s.common.Close()
		return strings.TrimPrefix(s.common.path, string(tree)), nil
	}
	if got, err := locate(f, "gitdir: @/home/worktrees/w\n", "", "", ""); got != "/home" {
		f.Fatalf("the true pointer leads to %q: %v", got, err)
	}
	for _, target := range []string{"@/home/worktrees/w", "@/home", "../other", "../other/worktrees/w", "p", "p/worktrees/w", "worktrees/w"} {
		for _, common := range []string{"../..", "@/other", "../../../../other\r\n"} {
			f.Add("gitdir: "+target+"\n", "@/ws/.git\n", common, "[core]\nworktree = ..\n")
		}
	}
	f.Fuzz(func(t *testing.T, pointer, back, common, config string) {
		if got, err := locate(t, pointer, back, common, config); err == nil && got != "/home" && got != "/ws/p" {
			t.Errorf("it led to %s", got)
		}
	})
}

func FuzzNoHostConfigPutsAnotherKeyInTheSandboxs(f *testing.F) {
	tree := fuzzTree(f.TempDir())
	dir := tree.dir(f, ".")
	for _, seed := range []string{
		"[core]\nfilemode = false\nfsmonitor = evil\neol = \"lf\\n[alias]\"\n",
		"[submodule \"a\\\"]\\\\.b\"]\nurl = x\n[submodule.c]\nactive\n",
		"[submodule \"\r[core] pager = evil #\"]\nurl\n",
		"[submodule \"\"]\nurl\n[extensions]\nobjectformat = sha256\n",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		tree.put(t, map[string]string{"host": text})
		host, err := gitdir.ReadConfig(dir, "host")
		if err != nil {
			return
		}
		generated := new(preparer).config(&source{Repository: &gitdir.Repository{Config: host}}, &snapshot{}, false)
		tree.put(t, map[string]string{"sandbox": generated})
		got, err := gitdir.ReadConfig(dir, "sandbox")
		if err != nil {
			t.Fatalf("%q: %v", generated, err)
		}
		own := []string{"core.bare", "core.repositoryformatversion", "extensions.objectformat", "extensions.partialclone", "lfs.skipdownloaderrors", "lfs.storage"}
		for key, value := range got {
			carried := slices.Contains(carriedKeys(), key) || strings.HasPrefix(key, "submodule.") && strings.HasSuffix(key, ".active")
			if !slices.Contains(own, key) && (!carried || !slices.Contains(carriedValues(), value)) {
				t.Errorf("%q = %q, in %q", key, value, generated)
			}
		}
	})
}
