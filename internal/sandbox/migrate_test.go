package sandbox

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/record"
)

const sampleID = "0123456789abcdef"

// leaveSample has a keeper hold an ended sandbox of version 1, with some entries replaced.
// The sample is never to be changed.
func leaveSample(t *testing.T, k *machine, replaced map[string]string) (entries map[string]json.RawMessage) {
	t.Helper()
	text, err := os.ReadFile("testdata/bucket-1.json")
	must(t, err)
	must(t, json.Unmarshal(text, &entries))
	for name, value := range replaced {
		entries[name] = json.RawMessage(value)
	}
	keeper := k.open("{}").host.Keeper
	for name, value := range entries {
		must(t, keeper.Bucket(sampleID).Put(name, value))
	}
	keeper.Leave()
	return entries
}

func wantSample(t *testing.T, m *Manager) {
	t.Helper()
	s, err := m.Find(caller.Identity{UID: 41001}, "dev")
	must(t, err)
	info, denials, commands := s.Info(), s.events.Denials(nil), s.Commands()
	if info.State != Ended || info.EndMessage != "it was torn down" || info.Ended.Second() != 41 || info.Spec.User.UID != 41001 || !info.Spec.Unguarded ||
		info.Spec.Lifetime.MaxAge != time.Hour || info.Spec.Network.Request.Allow[0].String() != "a.test:80" || s.options.RequestID != "once" {
		t.Errorf("the sandbox is %+v", info)
	}
	if s.events.Last().Sequence != 9 || len(denials) != 1 || denials[0].Count != 2 {
		t.Errorf("its last event is %+v, and its denials %+v", s.events.Last(), denials)
	}
	if st := s.status; st.Counters.Hosts[0].RxBytes != 445 || !st.Paused || st.IdleSince.IsZero() {
		t.Errorf("its status is %+v", st)
	}
	if len(commands) != 1 || commands[0].Info().Result.ExitCode != 3 {
		t.Errorf("its commands are %+v", commands)
	}
}

func TestBucketOfVersion1OpensAndOpensAgainOnceMigrated(t *testing.T) {
	k := newMachine(t)
	entries := leaveSample(t, k, nil)
	// A field that has been renamed would otherwise be dropped in silence.
	for name, value := range map[string]any{
		"launch": new(struct {
			record.Request
			Version int
		}),
		"ending": new(record.Ending), "counters": &new(record.Status).Counters,
	} {
		decoder := json.NewDecoder(strings.NewReader(string(entries[name])))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(value); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}

	m, die := k.startDoomed()
	wantSample(t, m)
	bucket := m.host.Keeper.Bucket(sampleID)
	names := slices.DeleteFunc(bucket.Names(""), func(name string) bool { return strings.Contains(name, "/") })
	if want := []string{backend.RecordName, "launch", "launched", "status"}; !slices.Equal(names, want) {
		t.Errorf("its entries are %q, want %q", names, want)
	}
	if made, _, err := record.Launches.Load(bucket); made.NetnsCookie == 0 || !made.StandIns.IsValid() || made.Image == "" {
		t.Errorf("the launch made %+v: %v", made, err)
	}
	die()
	wantSample(t, k.start("{}"))
}

func TestBucketOfALaterVersionIsNotAdopted(t *testing.T) {
	k := newMachine(t)
	leaveSample(t, k, map[string]string{"launch": `{"version":3,"owner":"anything"}`})
	m := k.open("{}")
	defer m.host.Keeper.Close()
	if _, err := m.load(sampleID); err == nil || !strings.Contains(err.Error(), "version 3") {
		t.Errorf("got %v", err)
	}
	if found, err := m.findLeftovers(); err != nil || len(found.live)+len(found.ended) > 0 || len(m.host.Keeper.Buckets()) > 0 {
		t.Errorf("found %+v, and kept %q: %v", found, m.host.Keeper.Buckets(), err)
	}
}
