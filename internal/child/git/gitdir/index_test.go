package gitdir

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/cordon/cordon/test/testenv"
)

// runGit runs a script in a directory, and returns its lines in order.
func runGit(t testing.TB, dir, script string) []string {
	t.Helper()
	testenv.RequireTool(t, "git")
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = dir, []string{"PATH=" + os.Getenv("PATH"), "GIT_CONFIG_NOSYSTEM=1"}
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v", script, err)
	}
	return slices.Sorted(strings.Lines(string(out)))
}

func loadWorktree(t *testing.T, dir string) (*Repository, Dir) {
	t.Helper()
	file, err := os.Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = file.Close() })
	own, err := Dir{file}.Sub(".git")
	if err != nil {
		t.Fatal(err)
	}
	r, err := Load(own, own)
	if err != nil {
		t.Fatal(err)
	}
	return r, Dir{file}
}

const manyFiles = `mkdir -p d/e; for i in $(seq 200); do echo $i > d/e/$i; done; echo x > $(printf %0200d 1); echo y > z; git add .;`

func TestIndexIsReadAsGitReadsIt(t *testing.T) {
	for name, script := range map[string]string{
		"version 2": `git init -q;` + manyFiles,
		"version 3": `git init -q;` + manyFiles + `git update-index --skip-worktree d/e/7`,
		"version 4": `git init -q;` + manyFiles + `git update-index --index-version 4`,
		"SHA-256":   `git init -q --object-format=sha256;` + manyFiles,
		"split": `git init -q; git config splitIndex.maxPercentChange 100; git config core.splitIndex true;` + manyFiles +
			`git update-index --split-index; rm d/e/1??; echo new | tee d/e/9 d/new z > /dev/null; git add .`,
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			want := runGit(t, dir, script+"\n"+`git ls-files -s | while read -r mode id stage name; do echo $name $id $(stat -c '%s %Y' $name); done`)
			r, _ := loadWorktree(t, dir)
			index, err := r.Index()
			var got []string
			for _, e := range index.Entries {
				got = append(got, fmt.Sprintln(e.Path, e.ID(), e.Size(), e.Modified().Unix()))
			}
			if slices.Sort(got); err != nil || !slices.Equal(got, want) {
				t.Errorf("got %q, %v; want %q", got, err, want)
			}
			const list = `git ls-files -s --debug | grep -v flags`
			before := runGit(t, dir, list)
			if err := os.WriteFile(dir+"/.git/index", index.Encode(), 0o644); err != nil {
				t.Fatal(err)
			}
			if after := runGit(t, dir, "git fsck >/dev/null 2>&1 || exit 1\n"+list); !slices.Equal(before, after) {
				t.Errorf("git reads the encoded index as %q; want %q", after, before)
			}
		})
	}
}

func TestFiltersAreThoseThatGitFinds(t *testing.T) {
	const names = `a.key d/a.key d/e/a.key pub.key top d/top s/x s/t/x deep/x/y/z deep/z m d/m d/e/m b1 bx b] é.é d/in d/e/in i.key 'with space' '*' c5 cc u.key`
	dir := t.TempDir()
	want := runGit(t, dir, `git init -q; mkdir -p d .git/info
		printf '%s\n' '[attr]secret filter=macro -text' '# top filter=no' '*.key text filter=crypt' 'pub.key !filter' '/top filter=top' 's/* filter=one' \
			'deep/**/z filter=deep' 'm secret' 'b[]0-9] filter=class' '?.é filter=bytes' 'é.* filter=wide' '"with space" filter=quoted' '\* filter=star' \
			'c[![:digit:]] filter=negated' 'd/ filter=directory' > .gitattributes
		printf '%s\n' '/in filter=inner' 'e/** -filter' > d/.gitattributes; echo 'i.key filter=info' > .git/info/attributes
		printf 'u.* filter=user\nbx filter=user\n' > user
		git -c core.attributesFile=user -c core.quotePath=false check-attr filter -- `+names+` | sed 's/: filter: /:/; s/:un\(set\|specified\)$/:/'`)
	r, tree := loadWorktree(t, dir)
	filters := r.Filters(tree, ".", "u.* filter=user\nbx filter=user\n")
	for _, line := range want {
		name, filter, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":")
		if got := filters.Of(name); got != filter {
			t.Errorf("%s has the filter %q, want %q", name, got, filter)
		}
	}
	if len(want) < 20 {
		t.Errorf("git answered only %q", want)
	}
}

func FuzzEscapedNameMatchesItselfAlone(f *testing.F) {
	f.Add(`a/**/[b-\]?`)
	f.Fuzz(func(t *testing.T, name string) {
		Glob(name, true)(name)
		if matches := Glob(EscapeGlob(name), false); utf8.ValidString(name) && len(name) < 1000 && (!matches(name) || matches(name+"x")) {
			t.Errorf("%q", name)
		}
	})
}
