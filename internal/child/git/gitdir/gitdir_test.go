package gitdir

import (
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/testenv"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openDir(t testing.TB, name string) Dir {
	t.Helper()
	file, err := os.Open(name)
	must(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return Dir{file}
}

func configSamples() []string {
	return []string{
		"[core]\n\tFileMode = false\n\tbare\n",
		"\ufeff[Core] a=1\r\n[core] a = 2 ; comment\r\n# comment\n",
		"[submodule \"A/b \\\"c\\\\.d\"]\npath = \" a # b \"  c  \nurl = x\\\n  y\\t\\n\n",
		"[old.Style]\nkey =\n",
		"[a]\nb = no newline",
		"[a\n", "[a \"b]\n", "[a]\nb = \"open\n", "[a]\nb = \\q\n", "[a]\n= b\n", "[a]\nb c\n",
	}
}

func TestConfigIsReadAsGitReadsIt(t *testing.T) {
	git := testenv.RequireTool(t, "git")
	for _, text := range configSamples() {
		cmd := exec.Command(git, "config", "--file", "-", "--list", "-z")
		cmd.Stdin = strings.NewReader(text)
		out, gitErr := cmd.Output()
		want := Config{}
		for entry := range strings.SplitSeq(strings.TrimSuffix(string(out), "\x00"), "\x00") {
			key, value, ok := strings.Cut(entry, "\n")
			if want[key] = value; !ok {
				want[key] = "true"
			}
		}
		got, err := parseConfig(text)
		if (err == nil) != (gitErr == nil) || err == nil && !maps.Equal(got, want) {
			t.Errorf("%q: got %q, %v; git has %q, %v", text, got, err, want, gitErr)
		}
	}
}

func FuzzBadConfigIsNamedOnlyByItsLine(f *testing.F) {
	for _, text := range configSamples() {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := parseConfig(text); err != nil && strings.Trim(err.Error(), "line 0123456789") != "cannot be read" {
			t.Errorf("%q: %v", text, err)
		}
	})
}

func TestRefNamesAreJudgedAsGitJudgesThem(t *testing.T) {
	git := testenv.RequireTool(t, "git")
	for _, name := range strings.Split("a|a/b|é|$(a)|a@b|-a|a..b|.a|a/.b|a.lock|a.lock/b|a.|a/|a//b|a b|a\nb|a~|a^|a:|a?|a*|a[|a\\|a@{|a\x7f", "|") {
		name = "refs/heads/" + name
		if want := exec.Command(git, "check-ref-format", name).Run() == nil; ValidName(name) != want {
			t.Errorf("%q: git says %v", name, want)
		}
	}
}

func TestReftablesGiveTheRefsThatGitLists(t *testing.T) {
	for _, hash := range []string{"sha1", "sha256"} {
		dir := openDir(t, "testdata/"+hash)
		listed, err := dir.Text("expected", MaxRefBytes)
		must(t, err)
		want := Unpack(listed)
		want["HEAD"] = "ref: refs/heads/main"
		if got, err := ReadRefs(dir, true); err != nil || len(got) != 14 || !maps.Equal(got, want) {
			t.Errorf("%s: got %v, %v; want %v", hash, got, err, want)
		}
	}
}

func FuzzReftableYieldsOnlyWellFormedRefs(f *testing.F) {
	tables, err := filepath.Glob("testdata/*/reftable/*.ref")
	must(f, err)
	for _, name := range tables {
		table, err := os.ReadFile(name)
		must(f, err)
		f.Add(string(table))
		f.Add(string(table[:len(table)/2]))
	}
	f.Fuzz(func(t *testing.T, table string) {
		refs := Refs{}
		_ = refs.applyTable(table) // What it read before an error must be sound too.
		packed, rest := refs.Pack()
		if maps.Copy(rest, Unpack(packed)); !maps.Equal(rest, refs) {
			t.Errorf("%q was written as %q", refs, rest)
		}
	})
}

func TestOnlyRegularFilesInsideAreRead(t *testing.T) {
	root := t.TempDir()
	dir := openDir(t, root)
	must(t, dir.Put("sub/file", "text"))
	must(t, os.Symlink("sub", root+"/dirlink"))
	must(t, os.Symlink("sub/file", root+"/link"))
	must(t, unix.Mkfifo(root+"/fifo", 0o600))
	if text, err := dir.Text("sub/file", 4); text != "text" || err != nil {
		t.Errorf("got %q, %v", text, err)
	}
	for _, name := range []string{"link", "dirlink/file", "sub/../sub/file", root + "/sub/file", "fifo", "sub"} {
		if text, err := dir.Text(name, 1<<20); err == nil {
			t.Errorf("%s: read %q", name, text)
		}
	}
	if _, err := dir.Text("sub/file", 3); err == nil {
		t.Error("read a file that is over the limit")
	}
}
