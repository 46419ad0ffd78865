package nft_test

import (
	"math"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
)

func TestOneMoreNameCostsLittleHoweverManyThereAre(t *testing.T) {
	// The fastest of many is what load on the machine disturbs least.
	cost := func(names int) time.Duration {
		b, fastest := newFixture(t, nft.Config{}, standIns(names)...), time.Hour
		for i := range 100 {
			start := time.Now()
			ok(t, b.Add(nft.Element{Span: tcp(standIn(names+i, 443))}))
			fastest = min(fastest, time.Since(start))
		}
		return fastest
	}
	few, many := cost(10), cost(16384)
	if t.Logf("%s with few, %s with many", few, many); many > 30*few {
		t.Error("the cost grows with the number of names")
	}
}

func TestAllPortsOfAnAddressAreItsOwnAndLeaveOutPortZero(t *testing.T) {
	eachFamily(t, func(t *testing.T, one, two string) {
		all := through(tcp(one+"1"), addrOf(one).String(), math.MaxUint16)
		b := newFixture(t, nft.Config{Hold: time.Minute}, all)
		b.wantOpen("tcp", one+"1")
		b.wantOpen("tcp", one+"65535")
		b.wantRefused("tcp", one+"0")
		b.wantRefused("tcp", two+"0")
		b.wantRefused("udp", one+"1")
		if got := get(b.Elements())(t); len(got) != 1 || got[0].Span != all {
			t.Errorf("the kernel has %v", got)
		}
		ok(t, b.Update([]policy.Span{all}, nil))
		if got := get(b.Elements())(t); len(got) != 0 {
			t.Errorf("the kernel has %v", got)
		}
	})
}
