package e2e

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

// wantAdvice wants text to give advice with these values, in the API's terms and as data.
func wantAdvice(t *testing.T, text string, all []*cordonv1.Advice, words string, values map[string]string) {
	t.Helper()
	found := slices.ContainsFunc(all, func(a *cordonv1.Advice) bool { return a.GetText() == words && maps.Equal(a.GetValues(), values) })
	if !found || !strings.Contains(text, words) || strings.Contains(text, "supctl") || strings.Contains(text, " --") {
		t.Errorf("want %s with %v and nothing of supctl's, but got %q with %v", words, values, text, all)
	}
}

func TestTheAPIAdvisesInItsOwnTermsAndSupctlInItsOwn(t *testing.T) {
	s := harness.Start(t)
	ctx, api := harness.Context(t), s.Client()

	box := egressLaunch(t, s.Caller, "--allow", "a.test")
	box.refuses("c.test", egressNotAllowed, "http://c.test/")
	counters, err := api.Sandbox(box.ID).Counters(ctx)
	harness.Check(t, err)
	denial := egressDenial(t, counters.GetDenials(), "c.test", egressNotAllowed)
	wantAdvice(t, denial.GetMessage(), denial.GetAdvice(), "`network.allow: c.test`", map[string]string{"field": "network.allow", "value": "c.test"})
	box.Supctl("events").WantOutHas("c.test is not allowed; allow it with --allow c.test")

	_, err = api.Sandbox(box.ID).ExportGit(ctx)
	failure, ok := errors.AsType[*client.Error](err)
	if !ok {
		t.Fatalf("want the supervisor's error, but got %v", err)
	}
	wantAdvice(t, failure.Message, failure.Advice, "`workspace.git: private`", map[string]string{"field": "workspace.git", "value": "private"})
	s.Supctl("git", "export", box.ID).WantCode(125).WantErr("was not launched with --git private, so")

	// A notice keeps its advice across a restart.
	id := strings.TrimSpace(s.Supctl("launch", "--workspace", s.TempDir(), "--cow").OK())
	s.Sandbox(id).Sh("touch new").OK()
	s.Supctl("teardown", id).OK()
	s.Kill()
	s.Restart()
	record, err := s.Client().Sandbox(id).Get(ctx)
	harness.Check(t, err)
	wantAdvice(t, strings.Join(record.GetNotices(), "\n"), record.GetAdvice(), "`ApplyChanges("+id+")`", map[string]string{"method": "ApplyChanges", "sandbox": id})
	s.Supctl("inspect", id).WantOutHas("`supctl apply " + id + "`")
}
