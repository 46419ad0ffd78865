package sandbox

import (
	"fmt"
	"testing"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

func configured(t *testing.T) *Manager {
	t.Helper()
	cfg, err := config.Parse([]byte("{}"))
	if err != nil {
		t.Fatal(err)
	}
	m := &Manager{}
	m.config.Store(cfg)
	return m
}

func record(t *testing.T, r *registry, uid uint32, id, name string) *Sandbox {
	t.Helper()
	s, err := r.add(&Sandbox{manager: configured(t), id: id, owner: caller.Identity{UID: uid}, spec: spec.Spec{Name: name}}, 10, func() {})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestAReferenceNeverComesToMeanAnotherSandbox(t *testing.T) {
	var r registry
	r.retire(record(t, &r, 1, "0000000000000001", "beef"))
	record(t, &r, 1, "beef000000000002", "web")
	record(t, &r, 1, "cafe000000000003", "")
	record(t, &r, 1, "cafe100000000004", "")
	record(t, &r, 2, "dead000000000005", "web")
	record(t, &r, 2, "dead100000000006", "db")
	user, admin := caller.Identity{UID: 1}, caller.Identity{Admin: true}
	for _, c := range []struct {
		viewer    caller.Identity
		ref, want string
	}{
		{user, "web", "beef000000000002"},
		{user, "beef", "0000000000000001"},
		{user, "beef0", "beef000000000002"},
		{user, "bee", "SANDBOX_NOT_FOUND"},
		{user, "cafe", "INVALID_ARGUMENT"},
		{user, "", "INVALID_ARGUMENT"},
		{user, "dead000000000005", "SANDBOX_NOT_FOUND"},
		{user, "dead", "SANDBOX_NOT_FOUND"},
		{user, "db", "SANDBOX_NOT_FOUND"},
		{admin, "db", "dead100000000006"},
		{admin, "web", "INVALID_ARGUMENT"},
	} {
		s, err := r.find(c.viewer, c.ref)
		got := string(errdefs.ReasonOf(err))
		if err == nil {
			got = s.id
		}
		if got != c.want {
			t.Errorf("uid %d, %q: got %s, want %s", c.viewer.UID, c.ref, got, c.want)
		}
	}
}

func TestOneOwnersEndedSandboxesDoNotPushOutAnothers(t *testing.T) {
	var r registry
	r.retire(record(t, &r, 2, "other", ""))
	for i := range MaxEndedRecords + 1 {
		r.retire(record(t, &r, 1, fmt.Sprint("id", i), "reused"))
	}
	if r.byID["id0"] != nil || r.byID["id1"] == nil || r.byID["other"] == nil {
		t.Errorf("kept id0: %v, id1: %v, other: %v", r.byID["id0"] != nil, r.byID["id1"] != nil, r.byID["other"] != nil)
	}
}
