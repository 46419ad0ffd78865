package reword

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/advice"
)

func TestAdviceInAWrappedErrorBecomesSupctlsWords(t *testing.T) {
	for _, c := range []struct {
		advice advice.Message
		want   string
	}{
		{advice.Field("network.allow", "c.test:80"), "--allow c.test:80"},
		{advice.Field("workspace.copy_on_write", ""), "--cow"},
		{advice.Call("ExportGit", ""), "`supctl git export ID`"},
		{advice.CallWith("ApplyChanges", "abc", "to"), "`supctl apply abc --to DIR`"},
		{advice.New(advice.AddMount, "a mount", advice.Values{"source": "/a b"}), "--mount '/a b':rw --cwd '/a b'"},
		{advice.Field("of_a_later_release", "1"), "`of_a_later_release: 1`"},
		{advice.New("OF_A_LATER_RELEASE", "something else", nil), "something else"},
	} {
		err := errors.Join(errors.New("first"), fmt.Errorf("then: %w", advice.Sprintf("try %w", c.advice)))
		if got, want := Text(err.Error(), advice.Of(err)), "first\nthen: try "+c.want; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAWorkloadsBranchStaysOneWord(t *testing.T) {
	const branch = "refs/x/$(id);'`user`"
	take := advice.New(advice.TakeCommits, "take it", advice.Values{"worktree": "/w", "branch": branch, "lost": "refs/lost"})
	got := Notices([]string{"plain", take.Text}, append(take.Advice, advice.Field("user", "").Advice...))
	if want := "merge with `git -C /w merge 'refs/x/$(id);'\\''`user`'`"; len(got) != 3 || got[0] != "plain" || got[1] != want {
		t.Errorf("got %q, want three notices, of which the second is %q", got, want)
	}
}

func TestEveryMessageThatHasAdviceIsReworded(t *testing.T) {
	allow, count := advice.Field("network.allow", "a.test").Advice[0], 0
	protoregistry.GlobalTypes.RangeMessages(func(kind protoreflect.MessageType) bool {
		if field := kind.Descriptor().Fields().ByName("advice"); field != nil {
			count++
			m, a := kind.New(), &cordonv1.Advice{Kind: cordonv1.AdviceKind_ADVICE_KIND_SET_FIELD, Text: allow.Text, Values: allow.Values}
			m.Mutable(field).List().Append(protoreflect.ValueOfMessage(a.ProtoReflect()))
			if walk(m); a.GetText() != "--allow a.test" {
				t.Errorf("walk passes over %s", kind.Descriptor().Name())
			}
		}
		return true
	})
	if count == 0 {
		t.Error("no message has advice")
	}
}

func TestEveryKindOfAdviceIsWorded(t *testing.T) {
	for number, name := range cordonv1.AdviceKind_name {
		a := advice.Advice{Kind: advice.Kind(strings.TrimPrefix(name, "ADVICE_KIND_")), Text: "as it was", Values: advice.Values{"field": "user"}}
		if a.Kind == advice.CallMethod {
			a.Values = advice.Values{"method": "Diagnose"}
		}
		if number != 0 && phrase(a) == a.Text {
			t.Errorf("%s is not worded", name)
		}
	}
}

// inAPI reports whether a message has a field at a path such as "image.root".
func inAPI(message protoreflect.MessageDescriptor, path string) bool {
	name, rest, nested := strings.Cut(path, ".")
	field := message.Fields().ByName(protoreflect.Name(name))
	return field != nil && (!nested || inAPI(field.Message(), rest))
}

func TestEveryFieldAndMethodThatRootAdvisesIsInTheAPIAndHasASpelling(t *testing.T) {
	use := regexp.MustCompile(`advice\.(Field|Call|CallWith)\("([\w.]+)", (?:[^",]+|"\w*")(?:, "(\w+)")?\)`)
	methods := cordonv1.File_cordon_v1_supervisor_proto.Services().ByName("SupervisorService").Methods()
	var seen []string
	err := filepath.WalkDir("../..", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		source, err := os.ReadFile(name)
		for _, m := range use.FindAllStringSubmatch(string(source), -1) {
			exists := inAPI((*cordonv1.Spec)(nil).ProtoReflect().Descriptor(), m[2])
			if method := methods.ByName(protoreflect.Name(m[2])); m[1] != "Field" {
				exists = method != nil && (m[3] == "" || inAPI(method.Input(), m[3]))
			}
			if seen = append(seen, m[1]); !exists || spelling(join(m[2], m[3])) == "" {
				t.Errorf("%s: %s is not in the API, or has no spelling", name, m[0])
			}
		}
		return err
	})
	if err != nil || !slices.Contains(seen, "Field") || !slices.Contains(seen, "Call") || !slices.Contains(seen, "CallWith") {
		t.Errorf("found the uses %v: %v", seen, err)
	}
}

func TestAdviceThatBeginsWithOtherAdviceKeepsItsOwnWords(t *testing.T) {
	in := func(dir string) advice.Advice {
		return advice.Advice{Kind: advice.SyncSubmodule, Text: "sync in " + dir, Values: advice.Values{"superproject": dir}}
	}
	const want = "run `git -C '/repo/a b' submodule init && git -C '/repo/a b' submodule sync`"
	if got := Text("run sync in /repo/a b", []advice.Advice{in("/repo"), in("/repo/a b")}); got != want {
		t.Errorf("got %s", got)
	}
}

func TestStoredAdviceWithoutTheHostsHeadIsCheckedToo(t *testing.T) {
	for _, how := range []string{"continues", "rewrites"} {
		got := takeCommits(advice.Values{"worktree": "/w", "prefix": "refs/x/", "branch": "refs/x/heads/main", "files": "in_place", how: "true"})
		const want = `(cd /w && test "$(git branch --show-current)" = main && git rev-list -1 --ignore-missing --count HEAD --not refs/x/heads/main -- | grep -qx 0 || ! echo `
		if len(got) != 1 || !strings.Contains(got[0], want) {
			t.Errorf("got %q, want %q in it", got, want)
		}
	}
}

func TestAStoredResetWithoutAdviceIsCheckedToo(t *testing.T) {
	report := &cordonv1.ScheduleRunReport{Notices: []string{
		"their files are already there, so put them on your branch with `git -C '/a'\\''s w' reset refs/cordon/1/heads/main`; or stash the files, and merge", "other",
	}}
	walk(report.ProtoReflect())
	const want = `(cd '/a'\''s w' && test "$(git branch --show-current)" = main && git rev-list `
	if got := report.GetNotices(); !strings.Contains(got[0], want) || got[1] != "other" {
		t.Errorf("got %q, want %q in the first", got, want)
	}
}
