package sandbox

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/keeper"
)

const sampleID = "0123456789abcdef"

// withSampleBucket returns a Manager whose keeper holds an ended sandbox of
// version 1. The sample is never to be changed.
func withSampleBucket(t *testing.T) (*Manager, map[string]json.RawMessage) {
	t.Helper()
	var entries map[string]json.RawMessage
	text, err := os.ReadFile("testdata/shelf-1.json")
	if err == nil {
		err = json.Unmarshal(text, &entries)
	}
	if err != nil {
		t.Fatal(err)
	}
	m := configured(t)
	m.log = slog.New(slog.DiscardHandler)
	if m.keeper, err = keeper.Open(t.TempDir(), keeper.Options{}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = m.keeper.Close() })
	for name, value := range entries {
		if err := m.keeper.Bucket(sampleID).Put(name, value); err != nil {
			t.Fatal(err)
		}
	}
	return m, entries
}

func TestBucketOfVersion1StillOpens(t *testing.T) {
	m, entries := withSampleBucket(t)
	// A field that has been renamed would otherwise be dropped in silence.
	for name, value := range map[string]any{
		launchEntry: new(keptLaunch), partsEntry: new(keptParts), endingEntry: new(keptEnding), countersEntry: new(egress.Counters),
		endedEntry: new(time.Time), idleEntry: new(time.Time), "events/event/4": new(events.Event), "commands/command/1": new(keptCommand),
	} {
		decoder := json.NewDecoder(bytes.NewReader(entries[name]))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(value); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}

	found, err := m.survey()
	if err != nil || len(found.ended) != 1 {
		t.Fatalf("found %+v: %v", found, err)
	}
	m.reconcile(found)
	s := found.ended[0]
	info, denials, commands := s.Info(), s.events.Denials(nil), s.Commands()
	if info.State != Ended || info.EndMessage != "it was torn down" || info.OwnerUID != 41001 || info.Spec.Name != "dev" ||
		info.Spec.Lifetime.MaxAge != time.Hour || info.Spec.Network.Request.Allow[0].String() != "a.test:80" || s.options.RequestID != "once" {
		t.Errorf("the sandbox is %+v", info)
	}
	if s.events.Last().Sequence != 9 || len(denials) != 1 || denials[0].Count != 2 || s.final.Hosts[0].RxBytes != 445 {
		t.Errorf("its last event is %+v, its denials %+v and its counters %+v", s.events.Last(), denials, s.final)
	}
	if len(commands) != 1 || commands[0].Info().Result.ExitCode != 3 {
		t.Errorf("its commands are %+v", commands)
	}
}

func TestBucketOfALaterVersionIsNotAdopted(t *testing.T) {
	m, _ := withSampleBucket(t)
	if err := m.keeper.Bucket(sampleID).Put(launchEntry, json.RawMessage(`{"version":2,"owner":"anything"}`)); err != nil {
		t.Fatal(err)
	}
	if _, err := m.restore(sampleID); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("got %v", err)
	}
	if found, err := m.survey(); err != nil || len(found.live)+len(found.ended) > 0 || len(m.keeper.Buckets()) > 0 {
		t.Errorf("found %+v, and kept %q: %v", found, m.keeper.Buckets(), err)
	}
}
