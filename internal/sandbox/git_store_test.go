package sandbox

import (
	"reflect"
	"testing"
)

func TestAGitRecordOfVersion1OpensWhole(t *testing.T) {
	want := gitRecord{Version: 1, Name: "fix", InPlace: true, Repositories: []gitTarget{{
		Worktree:   "/srv/app",
		Own:        gitPlace{Named: "/srv/app/.git", Resolved: "/data/app/.git"},
		Common:     gitPlace{Named: "/srv/main/.git", Resolved: "/data/main/.git"},
		Alternates: []gitPlace{{Named: "/srv/pool", Resolved: "/data/pool"}},
	}}}
	if got, err := readGitRecord("testdata/git-1"); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}
