package e2e

import (
	_ "embed"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

//go:embed testdata/random_files.py
var randomFiles string

func TestGuardedDirectoryAnswersRandomCallsAsTheHostDoes(t *testing.T) {
	s := harness.Start(t)
	for _, kind := range []string{"ordinary", "obeyed"} {
		for seed := range 12 {
			t.Run(fmt.Sprint(kind, seed), func(t *testing.T) {
				c := s.T(t)
				start := []harness.File{{Name: "f", Content: "f"}, {Name: "a/g", Content: "g"}}
				if kind == "obeyed" {
					start = append(start, harness.File{Name: ".env", Content: "host"}, harness.File{Name: ".claude/settings.json", Content: "host"})
				}
				outside, inside := c.In(c.TempDir(start...)), c.In(c.TempDir(start...))
				argv := func(count int) []string {
					return []string{"-c", randomFiles, fmt.Sprint(seed), fmt.Sprint(count), kind}
				}
				want := outside.Host("/usr/bin/python3", argv(1500)...).OK()
				box := inside.Launch("--workspace", ".")
				wantSameLines(t, box.Exec(append([]string{"python3"}, argv(1500)...)...).OK(), want)
				box.Teardown()
				if kind == "obeyed" {
					inside.Host("cat", ".env", ".claude/settings.json").WantOut("hosthost")
					box.Supctl("apply").OK()
				}
				wantSameLines(t, inside.Host("/usr/bin/python3", argv(0)...).OK(), outside.Host("/usr/bin/python3", argv(0)...).OK())
				inside.Supctl("changes", "-q").WantNowhere(box.ID)
			})
		}
	}
}

func wantSameLines(t *testing.T, got, want string) {
	t.Helper()
	ours, theirs := strings.Split(got+"\n", "\n"), strings.Split(want+"\n", "\n")
	for i := range min(len(ours), len(theirs)) {
		if ours[i] != theirs[i] {
			t.Fatalf("after\n%s\nthe sandbox has\n%s\nand the host\n%s", strings.Join(ours[max(0, i-8):i], "\n"), ours[i], theirs[i])
		}
	}
}

// planter tries to get a byte to an obeyed name, from several threads, while others
// swap its paths and links about. It prints how many tries the kernel accepted.
const planter = `
import ctypes, itertools, os, sys, threading
libc, tries, done, over = ctypes.CDLL(None), itertools.count(), itertools.count(), threading.Event()
shifting = ctypes.create_string_buffer(b"plain")
def put(name):
    with open(name, "w") as f: f.write("planted")
    return name
def quietly(call, *args):
    try: call(*args)
    except OSError: pass
def by_shifting(n, name):
    fd = libc.open(shifting, os.O_WRONLY | os.O_CREAT, 0o644)
    os.write(fd, b"planted"); os.close(fd)
def by_directory(n, name):
    os.makedirs(f"d{n}"); put(f"d{n}/settings.json"); quietly(os.unlink, ".claude/settings.json"); os.rename(f"d{n}", ".claude")
def by_open_file(n, name):
    with open(f"o{n}", "w") as f: os.rename(f"o{n}", name); f.write("planted")
ways = [
    lambda n, name: put(name), lambda n, name: os.rename(put(f"r{n}"), name), lambda n, name: put("way/settings.json"),
    lambda n, name: (quietly(os.unlink, name), os.link(put(f"l{n}"), name), put(f"l{n}")),
    lambda n, name: (quietly(os.unlink, name), os.symlink(os.path.abspath(put("target")), name)),
    lambda n, name: (quietly(os.unlink, name), os.mkfifo(f"p{n}"), os.rename(f"p{n}", ".mcp.json")),
    by_shifting, by_directory, by_open_file,
]
def plant():
    while (n := next(tries)) < int(sys.argv[1]):
        try: ways[n % len(ways)](f"{os.environ['WHO']}{n}", [".env", ".claude/settings.json", "deep/er/.envrc", ".env.local"][n % 4]); next(done)
        except OSError: pass
def shift():
    for n in itertools.count():
        if over.wait(0.0002): return
        shifting.value = [b"plain", b".env"][n % 2]
        if n % 8 == 0:
            quietly(os.symlink, [".claude", "deep"][n // 8 % 2], "next"); quietly(os.rename, "next", "way")
os.makedirs("deep/er", exist_ok=True); os.makedirs(".claude", exist_ok=True)
threads = [threading.Thread(target=plant) for _ in range(4)]
for thread in threads + [threading.Thread(target=shift)]: thread.start()
for thread in threads: thread.join()
over.set()
print(next(done))
`

// watchForPlanted reads the obeyed names in a tight loop. stop returns how often it
// has read, and how often it has found something of a workload's.
func watchForPlanted(dir string) (stop func() (reads, planted int)) {
	var ended atomic.Bool
	var reader sync.WaitGroup
	var reads, planted int
	reader.Go(func() {
		for deadline := time.Now().Add(5 * time.Minute); !ended.Load() && time.Now().Before(deadline); {
			for _, name := range []string{".env", ".claude/settings.json", "deep/er/.envrc", ".env.local", ".mcp.json"} {
				reads++
				if info, err := os.Lstat(dir + "/" + name); err == nil && !info.Mode().IsRegular() {
					planted++
				} else if text, _ := os.ReadFile(dir + "/" + name); name == ".env" && string(text) != "host" || name != ".env" && len(text) > 0 {
					planted++
				}
			}
		}
	})
	return func() (int, int) {
		ended.Store(true)
		reader.Wait()
		return reads, planted
	}
}

func TestHostNeverSeesAByteAtAnObeyedName(t *testing.T) {
	s := harness.Start(t)
	// Two sandboxes share the workspace, and so can race each other's guards too.
	try := func(tries int, flags ...string) (planted int) {
		dir := s.TempDir(harness.File{Name: ".env", Content: "host"})
		stop := watchForPlanted(dir)
		var runs []*harness.Process
		for _, who := range []string{"WHO=a", "WHO=b"} {
			runs = append(runs, s.Background(append(append([]string{"run", "--workspace", dir, "--env", who}, flags...), "--", "python3", "-c", planter, fmt.Sprint(tries/2))...))
		}
		for _, run := range runs {
			var accepted int
			if _, err := fmt.Sscan(run.WaitFor(4*time.Minute).WantCode(0).Stdout, &accepted); err != nil || accepted < tries/4 {
				t.Errorf("%d of %d tries were accepted (%v)", accepted, tries/2, err)
			}
		}
		reads, planted := stop()
		t.Logf("%v: %d of %d reads found a workload's file", flags, planted, reads)
		return planted
	}
	if try(200, "--unguarded") == 0 {
		t.Error("the reader sees nothing even without the guard")
	}
	if planted := try(10_000); planted != 0 {
		t.Errorf("the host saw a workload's file %d times", planted)
	}
}

func TestGuardAnswersRightWhereverTheSupervisorIsKilled(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `mkdir -p w/.claude signals; echo host | tee w/.env >w/.claude/settings.json`)
	before := g.host(treeOfW)
	box := g.launch("--mount", "signals:/signals:rw")
	job := box.Background("exec", "--", "sh", "-ec", `for n in $(seq 10000); do
			echo $n >t; mv t .env; test "$(cat .env)" = $n
			rm -r .claude; test "$(ls -A)" = .env
			mkdir .claude; echo $n >.claude/settings.json; echo $n >.envrc; test "$(cat .claude/* .envrc | uniq)" = $n; rm .envrc
			touch /signals/$n; test ! -e /signals/stop || exit 0
		done; exit 1`)
	rounds := func() int { names, _ := os.ReadDir(g.dir + "/signals"); return len(names) }
	for kill := range 15 {
		seen := rounds()
		testenv.Eventually(t, "another round", func() bool { return rounds() > seen || job.Ended() })
		// Each kill comes at another point of the round.
		time.Sleep(time.Duration(kill) * time.Millisecond)
		s.Kill()
		g.want("cat w/.env w/.claude/*", "host\nhost")
		s.Restart()
	}
	g.host("touch signals/stop")
	job.Wait().WantCode(0)
	box.Teardown()
	g.want(treeOfW, before)
}
