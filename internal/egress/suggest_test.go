package egress

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/egress/explain"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/test/world"
)

func TestTheSuggestedPolicyCoversWhatWasTriedAndLaunches(t *testing.T) {
	cfg := allowing("*.wild.test", "mirror.test", "unused.test")
	cfg.Request.Deny, cfg.Operator.Deny, cfg.Operator.Floor = rules("b.test"), rules("v6.test"), rules("c.test")
	b := newFixture(t, cfg)
	works := []string{"x.wild.test:80", "c.test:80", "a.test:80", "mirror.test:80", world.ServerC + ":80"}
	for _, address := range append(works, "b.test:80", "v6.test:80") {
		_, _ = b.get(address)
	}
	b.Sync(t.Context())
	check(t, b.Close())
	allow, private, notices := b.Suggest()
	if want := []string{"a.test", "mirror.test:80", "x.wild.test:80", world.ServerC + ":80"}; !slices.Equal(allow, want) {
		t.Errorf("got %q, want %q", allow, want)
	}
	if len(notices) != 2 || !strings.Contains(notices[0], "b.test") || !strings.Contains(notices[1], "v6.test") {
		t.Errorf("got the notices %q", notices)
	}

	cfg.Request.Allow, cfg.Request.AllowPrivate = rules(allow...), prefixes(private[0]+"/32")
	again := newFixture(t, cfg)
	for _, address := range works {
		must(again.get(address))(t)
	}
	again.Sync(t.Context())
	if _, kept, _ := again.Suggest(); !slices.Equal(kept, private) {
		t.Errorf("the grant in use is suggested as %q, want %q", kept, private)
	}
}

func TestTheRecordForSuggestIsBounded(t *testing.T) {
	n := must(New(Config{}))(t)
	check(t, n.Close())
	for i := range explain.MaxHistory + 1 {
		n.history.Add(policy.Target{Name: fmt.Sprintf("n%d.test", i)})
	}
	if allow, _, notices := n.Suggest(); len(allow) != explain.MaxHistory || len(notices) != 1 {
		t.Errorf("got %d rules and the notices %q", len(allow), notices)
	}
}
