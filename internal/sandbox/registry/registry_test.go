package registry

import (
	"fmt"
	"testing"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
)

func add(t *testing.T, r *Registry[string], uid uint32, id, name string) string {
	t.Helper()
	if _, err := r.Add(Entry[string]{Sandbox: id, ID: id, Name: name, Owner: uid}, 10, func() {}); err != nil {
		t.Fatal(err)
	}
	return id
}

func TestAReferenceNeverComesToMeanAnotherSandbox(t *testing.T) {
	var r Registry[string]
	r.Retire(add(t, &r, 1, "0000000000000001", "beef"), 1<<20)
	add(t, &r, 1, "beef000000000002", "web")
	add(t, &r, 1, "cafe000000000003", "")
	add(t, &r, 1, "cafe100000000004", "")
	add(t, &r, 2, "dead000000000005", "web")
	add(t, &r, 2, "dead100000000006", "db")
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
		s, err := r.Find(c.viewer, c.ref)
		got := string(errdefs.ReasonOf(err))
		if err == nil {
			got = s
		}
		if got != c.want {
			t.Errorf("uid %d, %q: got %s, want %s", c.viewer.UID, c.ref, got, c.want)
		}
	}
}

func TestOneOwnersEndedSandboxesDoNotPushOutAnothers(t *testing.T) {
	var r Registry[string]
	r.Retire(add(t, &r, 2, "other", ""), 1<<20)
	for i := range MaxEnded + 1 {
		r.Retire(add(t, &r, 1, fmt.Sprint("id", i), "reused"), 1<<20)
	}
	if r.byID["id0"] != nil || r.byID["id1"] == nil || r.byID["other"] == nil {
		t.Errorf("kept id0: %v, id1: %v, other: %v", r.byID["id0"] != nil, r.byID["id1"] != nil, r.byID["other"] != nil)
	}
}
