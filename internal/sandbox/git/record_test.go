package git

import (
	"reflect"
	"testing"
)

func TestAGitRecordOfVersion1OpensWhole(t *testing.T) {
	want := record{Version: 1, Name: "fix", InPlace: true, Repositories: []hostRepository{{
		Worktree:   "/srv/app",
		Own:        hostPath{Named: "/srv/app/.git", Resolved: "/data/app/.git"},
		Common:     hostPath{Named: "/srv/main/.git", Resolved: "/data/main/.git"},
		Alternates: []hostPath{{Named: "/srv/pool", Resolved: "/data/pool"}},
	}}}
	if got, err := readRecord("testdata/git-1"); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}
