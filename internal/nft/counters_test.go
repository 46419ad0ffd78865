package nft_test

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/test/testenv"
)

// datagrams is the count of UDP packets to or from host with these payloads.
func datagrams(host string, sizes ...uint64) nft.Count {
	headers := uint64(20 + 8)
	if addrOf(host).Is6() {
		headers = 40 + 8
	}
	var c nft.Count
	for _, size := range sizes {
		c.Packets++
		c.Bytes += headers + size
	}
	return c
}

func TestCountersAreExactForEachAddressAndDirectionAndOutliveARevoke(t *testing.T) {
	eachFamily(t, func(t *testing.T, one, two string) {
		spans := []policy.Span{udp(one + "123"), udp(one + "124"), udp(two + "123")}
		b := newFixture(t, nft.Config{}, spans...)
		b.exchange(one+"123", 100, 1000)
		b.exchange(one+"124", 200, 2000)
		b.exchange(two+"123", 7, 9)
		b.wantRefused("udp", one+"125")
		b.wantRefused("tcp", one+"123")
		ok(t, b.Update(spans, nil))
		b.wantRefused("udp", one+"123")

		want := []nft.Counter{
			{Addr: addrOf(one), Tx: datagrams(one, 100, 200), Rx: datagrams(one, 1000, 2000)},
			{Addr: addrOf(two), Tx: datagrams(two, 7), Rx: datagrams(two, 9)},
		}
		if got := get(b.Counters())(t); !slices.Equal(got, want) {
			t.Errorf("counters are %v, want %v", got, want)
		}
	})
}

func TestAStreamIsCountedWithLittleMoreThanItsPayload(t *testing.T) {
	const up, down = 2 << 20, 8 << 20
	b := newFixture(t, nft.Config{}, tcp("192.0.2.1:443"))
	client, gateway := b.connect("192.0.2.1:443")
	transfer(t, client, gateway, up)
	transfer(t, gateway, client, down)
	// The margin is for headers, and the odd segment that is sent twice.
	c := get(b.Counters())(t)[0]
	if c.Tx.Bytes < up || c.Tx.Bytes > up*5/4 || c.Rx.Bytes < down || c.Rx.Bytes > down*5/4 {
		t.Errorf("counted %+v for %d bytes up and %d down", c, up, down)
	}
	if total := get(b.Refused())(t); total != (nft.Count{}) {
		t.Errorf("refused %+v, want nothing", total)
	}
}

func TestWhenCountersAreFullNewAddressesAreRefused(t *testing.T) {
	const most = 300 // enough for a listing of several messages
	b := newFixture(t, nft.Config{MaxAddresses: most}, through(udp(standIn(0, 123)), "198.18.255.255", 123))
	for i := range most {
		b.wantOpen("udp", standIn(i, 123))
	}
	b.wantRefused("udp", standIn(most, 123))
	ok(t, b.EnableIPv6()) // replacing the rules must not make room
	b.wantRefused("udp", standIn(most, 123))
	b.exchange(standIn(0, 123), 1, 1)
	if n := len(get(b.Counters())(t)); n != most {
		t.Errorf("%d addresses are counted, want %d", n, most)
	}
	if total := get(b.Refused())(t); total.Packets != 2 {
		t.Errorf("refused %d packets, want 2", total.Packets)
	}
}

func TestEachRefusalIsReportedOnce(t *testing.T) {
	eachFamily(t, func(t *testing.T, one, two string) {
		b := newFixture(t, nft.Config{}, udp(two+"123"))
		const probe = uint64(len("probe"))
		to := nft.Destination{Addr: addrOf(one), Protocol: policy.UDP, Port: 443}
		for _, sizes := range [][]uint64{{probe, probe}, nil, {probe}} {
			var want []nft.Refusal
			for range sizes {
				b.wantRefused("udp", one+"443")
				want = []nft.Refusal{{Destination: to, Count: datagrams(one, sizes...)}}
			}
			b.wantOpen("udp", two+"123")
			if got := get(b.DrainRefusals())(t); !slices.Equal(got, want) {
				t.Errorf("refusals are %v, want %v", got, want)
			}
		}
		if got, want := get(b.Refused())(t), datagrams(one, probe, probe, probe); got != want {
			t.Errorf("the total is %v, want %v", got, want)
		}
	})
}

func TestAFullRecordStillRefusesAndCountsAndIsEmptiedByDraining(t *testing.T) {
	const attempts = nft.MaxRefusals + 50
	b := newFixture(t, nft.Config{})
	for port := range attempts {
		b.wantRefused("tcp", "192.0.2.1:"+strconv.Itoa(1+port))
	}
	if total := get(b.Refused())(t); total.Packets != attempts {
		t.Errorf("refused %d packets, want %d", total.Packets, attempts)
	}
	if n := len(get(b.DrainRefusals())(t)); n != nft.MaxRefusals {
		t.Errorf("%d refusals were recorded, want %d", n, nft.MaxRefusals)
	}
	b.wantRefused("tcp", "192.0.2.1:1")
	b.wantRefused("tcp", "192.0.2.2:1")
	if got := get(b.DrainRefusals())(t); len(got) != 2 || got[0].Packets != 1 || got[1].Packets != 1 {
		t.Errorf("refusals are %v, want the last two", got)
	}
}

func TestTheSandboxKernelsOwnPacketsAreNotRefusals(t *testing.T) {
	eachFamily(t, func(t *testing.T, one, _ string) {
		b := newFixture(t, nft.Config{}, tcp(one+"443"), udp(one+"123"))

		// An answer to a closed socket draws an ICMP error.
		b.wantOpen("udp", one+"123")
		conn := get(b.dial("udp", one+"123"))(t)
		closed := netip.MustParseAddrPort(conn.LocalAddr().String())
		ok(t, conn.Close())
		ok(t, b.reply(netip.MustParseAddrPort(one+"123"), closed, 1))

		// Aborting a revoked connection sends a reset.
		client, _ := b.connect(one + "443")
		ok(t, b.Update([]policy.Span{tcp(one + "443")}, nil))
		ok(t, errors.Join(client.SetLinger(0), client.Close()))

		b.wantRefused("tcp", one+"443")
		if total := get(b.Refused())(t); total.Packets != 1 {
			t.Errorf("refused %d packets, want the one connection attempt", total.Packets)
		}
	})
}

func TestTheNotifierAnnouncesEveryRefusalAndThenFallsSilent(t *testing.T) {
	b := newFixture(t, nft.Config{}, tcp("192.0.2.1:443"))
	b.wantRefused("tcp", "192.0.2.2:1")
	notifier := closeLater(t, get(b.Notifier())(t))
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	hear := func(packets uint64) {
		t.Helper()
		for packets > 0 {
			ok(t, notifier.Wait(ctx))
			for _, r := range get(b.DrainRefusals())(t) {
				packets -= r.Packets
			}
		}
	}
	hear(1) // from before it was opened
	for range 3 {
		// The second of these comes too soon after the first to ring.
		b.wantRefused("tcp", "192.0.2.2:2")
		hear(1)
		b.wantRefused("tcp", "192.0.2.2:3")
		hear(1)
	}

	testenv.Eventually(t, "the notifier to fall silent", func() bool {
		b.wantOpen("tcp", "192.0.2.1:443")
		brief, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
		defer cancel()
		return errors.Is(notifier.Wait(brief), context.DeadlineExceeded)
	})
	b.wantRefused("udp", "192.0.2.2:4")
	hear(1)

	ok(t, notifier.Close())
	if err := notifier.Wait(ctx); err == nil || ctx.Err() != nil {
		t.Errorf("waiting on a closed notifier gave %v", err)
	}
}
