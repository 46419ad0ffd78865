package e2e

import (
	"slices"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// treeOfW lists all that the directory w holds, with the sums of its files.
const treeOfW = `cd w; find . -path ./.git -prune -o -type f -exec cksum {} + -o -printf '%y %p %l\n' | sort; find . -type f -perm /111 -not -path './.git/*'`

// onlySet returns the id of the one change set that the caller has.
func (g gitShell) onlySet() string {
	g.t.Helper()
	ids := strings.Fields(g.Supctl("changes", "-q").OK())
	if len(ids) != 1 {
		g.t.Fatalf("the change sets are %q", ids)
	}
	return ids[0]
}

func TestWriteToAnObeyedFileIsHeldForReview(t *testing.T) {
	s := harness.Start(t)
	const start = `mkdir -p w/.claude w/sub/.vscode; cd w; echo host | tee .env .claude/settings.json sub/.vscode/tasks.json .envrc >plain`
	for name, script := range map[string]string{
		"create":            `echo new >.mcp.json; mkdir -p a/b/.claude; echo new >a/b/.claude/settings.local.json`,
		"append":            `echo BASE_URL=x >>.env`,
		"save by rename":    `sed -i s/host/new/ .claude/settings.json .env`,
		"another case":      `echo new >.MCP.json`,
		"delete":            `rm .envrc .claude/settings.json`,
		"delete directory":  `rm -r sub`,
		"delete and make":   `rm -r .claude; mkdir .claude; echo new >.claude/settings.json`,
		"mode":              `chmod +x .envrc; chmod 600 .env`,
		"truncate":          `truncate -s 1 .env; python3 -c 'import os; os.truncate(".envrc", 2)'`,
		"link":              `ln -sf plain .envrc; ln -s sub .gemini`,
		"move in":           `mkdir /tmp/d; echo new >/tmp/d/mcp.json; mv /tmp/d d; mv d .cursor`,
		"move aside":        `mv .env .env.old`,
		"through a link":    `ln -s "$PWD/.env" /tmp/l; echo new >/tmp/l; exec 3<.envrc; echo new >/proc/self/fd/3`,
		"rename while open": `exec 5>tmp; echo new >&5; mv tmp .env; echo late >&5; echo last >>.env`,
		"out of packages":   `mkdir -p node_modules/p; echo new >node_modules/p/.envrc; mv node_modules/p p; rmdir node_modules`,
	} {
		t.Run(name, func(t *testing.T) {
			const show = `; find . -type f -exec cksum {} + -o -type l -printf '%p %l\n' -o -print | sort; find . -type f -perm /111`
			g := newGitShell(t, s.Caller, start)
			want := newGitShell(t, s.Caller, start).host("cd w;" + script + show + "; rm -f /tmp/l")
			const obeyed = `cd w; ls -l --time-style=full-iso .env .envrc .claude/settings.json sub/.vscode/tasks.json; cat .env .envrc .claude/* sub/.vscode/*`
			before, original := g.host(treeOfW), g.host(obeyed)

			box := g.launch()
			box.Sh("set -e;" + script + show).WantOut(want + "\n")
			g.want(obeyed, original)
			g.want(`cd w; grep -rl new . || true`, "")
			box.Supctl("teardown").WantErr("held back", "supctl diff "+box.ID)
			g.want(treeOfW, before)
			box.Supctl("apply").OK()
			g.want("cd w"+show, want)
			wantNoChangeSets(t, s)
		})
	}
}

func TestHeldFilesCanBeListedDiscardedAndConflict(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `mkdir w; echo host >w/.env; echo KEY= >w/.env.example`)
	before := g.host(treeOfW)
	g.inside(`echo more >>.env; cp .env.example .env.local; mkdir .vscode; echo {} >.vscode/tasks.json`).WantCode(0).WantErr(`".env", ".env.local", ".vscode/tasks.json"`)
	g.Supctl("changes").WantOutHas("held")
	g.Supctl("diff", g.onlySet(), "--patch").WantOutHas("+more", "+KEY=", "shell", "editor").WantNowhere("conflict")
	g.host("echo edited >w/.env; echo mine >w/.env.local")
	g.Supctl("apply", g.onlySet()).WantCode(125).WantErr(`".env" (changed on the host)`, `".env.local" (created on the host)`)
	g.Supctl("apply", g.onlySet(), ".vscode").OK()
	g.Supctl("discard", g.onlySet()).OK()
	g.want("cd w; cat .env .env.local .vscode/*; rm -r .env.local .vscode; echo host >.env; cd ..;"+treeOfW, "edited\nmine\n{}\n"+before)

	// What ends as it began is no change, and examples and packages' files are not held.
	g.inside(`cp .env /tmp/e; rm .env; cp /tmp/e .env; echo >.envrc; rm .envrc; echo new >>.env.example
		mkdir -p node_modules/p/.vscode; echo new | tee node_modules/p/.env node_modules/p/.vscode/tasks.json Makefile`).WantCode(0).WantNowhere("held")
	g.want("grep -rl new w | wc -l", "4")
	wantNoChangeSets(t, s)
}

func TestEveryWritableDirectoryAndEntryIsGuarded(t *testing.T) {
	s := harness.Start(t, harness.Config("guard: {hold: [operators.conf]}"))
	g := newGitShell(t, s.Caller, `mkdir w m out .claude; echo new >local; echo host >w/.envrc; ln -s w/real.yaml link.yaml; echo 'workspace: {source: .}' >w/real.yaml`)
	box := g.Launch("-f", "link.yaml", "--workspace", "w", "--mount", "m:/m:rw", "--mount", ".claude:/c:rw", "--hold", "tools/*.sh")
	box.Sh(`set -e; mkdir -p x/tools; echo new | tee /m/.envrc /c/settings.json operators.conf x/tools/a.sh real.yaml /m/plain >x/tools/plain`).OK()
	g.Supctl("cp", "local", box.ID+":.mcp.json").OK()
	g.Supctl("cp", "local", box.ID+":.mcp.json").OK()
	g.Supctl("cp", "local", box.ID+":.vscode/tasks.json").OK()
	g.Supctl("cp", "local", box.ID+":copied").OK()
	_, err := g.Stub().Remove(harness.Context(t), &cordonv1.RemoveRequest{Sandbox: box.ID, Path: []byte(".envrc")})
	harness.Check(t, err)
	box.Sh(`cat .mcp.json .vscode/*; ls -A | grep -c envrc || true`).WantOut("new\nnew\n0\n")
	g.want("grep -rl new w m .claude | sort; cat w/.envrc", "m/plain\nw/copied\nw/x/tools/plain\nhost")
	box.Teardown()
	ids := strings.Fields(g.Supctl("changes", "-q").OK())
	for _, id := range ids {
		g.Supctl("apply", id).OK()
	}
	if len(ids) != 3 {
		t.Errorf("three directories have the sets %q", ids)
	}
	g.want("grep -rl new w m .claude | wc -l; test ! -e w/.envrc", "10")
	g.Sh("true", "--hold", "../x").WantCode(125).WantErr("spec.hold[0]", "absolute path")
}

func TestUnguardedWritesEverythingAndIsReported(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `mkdir w`)
	box := g.launch("--unguarded")
	box.Sh("echo new >.envrc").OK()
	g.want("cat w/.envrc", "new")
	box.Supctl("inspect").WantOutHas("unguarded")
	g.launch().Supctl("inspect").WantOutHas("SANDBOXED").WantNowhere("unguarded")
}

func TestLinksOfTheHostsMakeTheirTargetsObeyed(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `mkdir -p w/conf/agent w/a/b/c/d/shared; cd w; echo host | tee conf/envrc a/b/c/d/shared/env >conf/other
		ln -s conf/hop .envrc; ln -s envrc conf/hop; ln -s "$PWD/conf/agent" .claude; ln -s shared/env a/b/c/d/.env; echo host >sideways; ln -s ../../sideways a/b/.envrc`)
	g.inside(`echo new | tee sideways conf/envrc conf/agent/settings.json a/b/c/d/shared/env conf/agent/notes.md >conf/other; cat .envrc .claude/settings.json
		mv conf moved; mkdir conf; echo new >conf/hop`).WantOut("new\nnew\n").WantCode(0)
	g.want("cd w; cat a/b/.envrc .envrc a/b/c/d/.env moved/other moved/agent/notes.md; test ! -e .claude/settings.json", "host\nhost\nhost\nnew\nnew")
}

func TestWriteSparesTheOtherNamesOfAFile(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `mkdir w; for f in a b c d; do echo twin >$f; ln $f w/$f; done; echo host >w/.env; ln w/.env w/alias`)
	g.inside(`echo more >>a; echo new >b; chmod 700 c; ln d e; echo more >>e; echo more >>alias
		echo own >f; ln f g; echo more >>g; cat a b f .env`).WantOut("twin\nmore\nnew\nown\nmore\nhost\n")
	g.want("cat a b d w/.env w/a; stat -c %a c w/c", "twin\ntwin\ntwin\nhost\ntwin\nmore\n644\n700")
}

func TestHostsEditsAndTheirEventsArriveInside(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `mkdir w; echo old | tee w/.env w/.envrc >w/f`)
	box := g.launch()
	box.Sh("echo own >.envrc; echo own >.mcp.json").OK()
	watch := box.Background("exec", "--", "python3", "-uc", `
import ctypes, os
libc = ctypes.CDLL(None); fd = libc.inotify_init(); libc.inotify_add_watch(fd, b".", 0x80); print("watching")
os.read(fd, 999); print(open(".env").read())`)
	watch.AwaitOut("watching")
	g.host("cd w; echo new >f; for f in .env .envrc; do echo saved >t; mv t $f; done; rm .mcp.json")
	watch.Wait().WantOutHas("saved")
	box.Sh("cat f .env .envrc .mcp.json").WantOut("new\nsaved\nown\nown\n")

	// Once applied, a file is the host's again.
	box.Supctl("diff").WantOutHas("changed on the host")
	box.Supctl("apply", "--force").OK()
	box.Sh("true").OK()
	g.host("echo later >>w/.envrc")
	box.Sh("cat .envrc").WantOut("own\nlater\n")
	box.Supctl("teardown").WantNowhere("held")
}

func TestHeldWritesKeepTheirTimesReachWatchersAndFollowTheHostsRenames(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `mkdir -p w/src; echo host >w/.envrc`)
	box := g.launch()
	box.Sh("touch -d @1000000000 .envrc; echo own >src/.env").OK()
	box.Sh("stat -c %Y .envrc").WantOut("1000000000\n")
	g.host("cd w; echo later >>.envrc; mv src moved")
	box.Sh("cat .envrc moved/.env").WantOut("host\nlater\nown\n")
	box.Exec("python3", "-c", `
import ctypes, os
libc = ctypes.CDLL(None); fd = libc.inotify_init(); libc.inotify_add_watch(fd, b"moved", 0x6)
with open("moved/.env", "a") as f: f.write("more\n")
print(b".env" in os.read(fd, 999))`).WantOut("True\n")
	box.Teardown()
	g.want("cd w; find . -type f", "./.envrc")
	box.Supctl("apply").OK()
	g.want("cd w; ls; cat moved/.env", "moved\nown\nmore")
}

func TestApplyToARunningSandboxWritesOnlyTheFlaggedFilesThatWereShown(t *testing.T) {
	s := harness.Start(t)
	for _, flags := range [][]string{nil, {"--cow"}} {
		g := newGitShell(t, s.Caller, `mkdir w`)
		box := g.launch(flags...)
		box.Sh("echo shown >.envrc").OK()
		box.Supctl("apply").WantCode(125).WantErr(`".envrc"`, "supctl diff").WantNowhere("--force")
		box.Supctl("diff").OK()
		box.Sh("echo swapped >.envrc").OK()
		box.Supctl("apply", "--force").WantCode(125).WantErr(`".envrc"`)
		box.Supctl("diff").OK()
		box.Sh("echo added >.mcp.json; echo plain >notes").OK()
		box.Supctl("apply").WantCode(125).WantErr(`".mcp.json"`).WantNowhere("envrc")
		g.want("cat w/.envrc w/.mcp.json 2>/dev/null || true", "")
		box.Supctl("apply", ".envrc").OK()
		g.want("cat w/.envrc", "swapped")
		box.Teardown()
	}
}

func TestGuardHoldsWhileTheSupervisorRestarts(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `mkdir w; echo host >w/.envrc; echo secret >w/key`)
	box := g.launch("--hide", "key")
	box.Sh("echo own >.env").OK()
	box.Sh(`until [ -e go ]; do sleep 0.02; done; cat key >read; echo more >>.env; touch wrote; rm .envrc; echo new >.mcp.json; touch done`, "--detach").OK()
	s.Kill()
	g.host("cd w; echo secret >t; mv t key; touch go")
	s.Restart()
	testenv.Eventually(t, "the command to go on", func() bool { return harness.Exists(g.dir + "/w/done") })
	box.Sh("cat .env .mcp.json key read; ls -A").WantOut("own\nmore\nnew\n.env\n.mcp.json\ndone\ngo\nkey\nread\nwrote\n")
	g.want("cd w; cat .env .envrc .mcp.json", "host")

	// Nothing but a mount needs the supervisor.
	box.Sh(`until [ -e again ]; do sleep 0.02; done; echo last >>.env; sync .env; mkdir d; touch d/f`, "--detach").OK()
	s.Kill()
	g.host("touch w/again")
	testenv.Eventually(t, "a write with no supervisor", func() bool { return harness.Exists(g.dir + "/w/d/f") })

	s.PowerOff()
	s.Restart()
	testenv.Eventually(t, "the stubs to go", func() bool { return !harness.Exists(g.dir+"/w/.env") && !harness.Exists(g.dir+"/w/.mcp.json") })
	g.Supctl("apply", box.ID).OK()
	g.want("cd w; cat .env .mcp.json; test ! -e .envrc", "own\nmore\nlast\nnew")
}

func TestWhatElseProgramsDoWithFilesWorksInAGuardedDirectory(t *testing.T) {
	s := harness.Start(t)
	const script = `set -e
		test -w . && test -w "$PWD" && echo writable
		mkfifo pipe; cat pipe & echo piped >pipe; wait
		for n in $(seq 30); do cp /bin/true run; ./run; done
		(echo out >/dev/stdout) >captured; cat captured; flock lock echo locked
		mkdir -m 700 d; cp -a d e; install -m 750 captured d/i; tar cf t.tar d; rm -r d; tar xpf t.tar; stat -c %a d d/i e
		python3 -c '
import ctypes, mmap, os, socket, sqlite3
server = socket.socket(socket.AF_UNIX); server.bind("d/s.sock"); server.listen(); socket.socket(socket.AF_UNIX).connect("d/s.sock"); print(server.getsockname())
socket.socket(socket.AF_UNIX).bind("@sock"); print(os.path.exists("@sock"))
fd = os.open(".", os.O_TMPFILE | os.O_RDWR); os.write(fd, b"nameless"); mmap.mmap(fd, 1)[0] = 78
here = os.open(".", os.O_RDONLY); os.link(f"/proc/self/fd/{fd}", "named", dst_dir_fd=here); print(open("named").read())
with open("shown", "w") as f: print(os.readlink(f"/proc/self/fd/{f.fileno()}") == os.path.abspath("shown"), os.get_inheritable(f.fileno()))
db = sqlite3.connect("db"); db.execute("pragma journal_mode=wal"); db.execute("create table t(a)"); db.commit()
ctypes.CDLL(None).prctl(4, 0)
os.mkdir("closed", dir_fd=here); open("closed/f", "w").close(); os.fchmod(os.open("closed/f", os.O_RDONLY), 0o400); print(oct(os.stat("closed/f").st_mode))'`
	want := s.In(s.TempDir()).Host("sh", "-c", script).OK()
	for _, user := range []harness.User{harness.Alice, harness.Root} {
		c := s.As(user)
		c.Sh(script, "--workspace", c.TempDir()).WantOut(want + "\n").WantCode(0)
	}
}

func TestOnlyTheGuardsTwoThreadsKeepACapability(t *testing.T) {
	s := harness.Start(t)
	out := s.Sh(`grep -h ^CapPrm /proc/self/status /proc/1/task/*/status | cut -f2; ls /run/cordon/guard /run/cordon/private /proc/1/task/*/root/ 2>/dev/null | grep -v :$`,
		"--workspace", s.TempDir()).Stdout
	kept := slices.DeleteFunc(strings.Fields(out), func(set string) bool { return strings.Trim(set, "0") == "" })
	if !slices.Equal(kept, []string{"0000000000080000", "0000000000080000"}) {
		t.Errorf("the threads have\n%s", out)
	}
}

// withListener runs its arguments under a seccomp filter that has a listener, as WSL2 can.
const withListener = `
import ctypes, os, platform, struct, sys
allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7fff0000))
program = ctypes.create_string_buffer(struct.pack("HP", 1, ctypes.addressof(allow)))
listener = ctypes.CDLL(None).syscall({"x86_64": 317, "aarch64": 277}[platform.machine()], 1, 8, program)
os.set_inheritable(listener, True)
os.execv(sys.argv[1], sys.argv[1:])`

func TestHostThatCannotGuardSaysSoAndNamesTheFlag(t *testing.T) {
	g := newGitShell(t, harness.Start(t, harness.Wrapper("/usr/bin/python3", "-c", withListener)).Caller, `mkdir w`)
	g.inside("echo new >.envrc").WantCode(125).WantErr("cannot guard", "--unguarded")
	g.inside("echo new >.envrc", "--cow").WantCode(0)
	g.want("ls -A w", "")
	g.inside("echo new >.envrc", "--unguarded").WantCode(0)
	g.want("cat w/.envrc", "new")
}

func TestScheduledRunIsGuarded(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `mkdir w`)
	g.Supctl("schedule", "add", "nightly", "--cron", "0 3 1 1 *", "--workspace", "w", "--", "sh", "-c", "echo new | tee .envrc >plain").OK()
	g.Supctl("schedule", "run", "nightly").OK()
	testenv.Eventually(t, "the run to end", func() bool { return strings.Contains(g.Supctl("changes").Stdout, "kept") })
	g.want("ls -A w", "plain")
}
