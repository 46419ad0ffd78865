package nft_test

import (
	"errors"
	"io"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/test/testenv"
)

func newHoldingFixture(t *testing.T, config nft.Config) *fixture {
	t.Helper()
	b := newFixture(t, config)
	ok(t, b.EnableIPv6())
	return b
}

func TestAHeldConnectionIsCountedApartUntilAllowedAndCutWhenRevoked(t *testing.T) {
	eachFamily(t, func(t *testing.T, one, _ string) {
		b := newHoldingFixture(t, nft.Config{Hold: time.Hour})
		client, gateway := b.connect(one + "443")
		transfer(t, client, gateway, 1000)
		held := get(b.Held())(t)
		if len(held) != 1 || held[0].Addr != addrOf(one) || held[0].Tx.Bytes < 1000 || held[0].Rx.Packets == 0 {
			t.Fatalf("held %v, want the connection's traffic", held)
		}
		if passed, refused := get(b.Counters())(t), get(b.Refused())(t); len(passed) != 0 || refused.Packets != 0 {
			t.Errorf("passed %v and refused %v, want neither", passed, refused)
		}

		ok(t, b.Add(nft.Permanent(tcp(one+"443"))...))
		transfer(t, gateway, client, 10) // the server may speak first
		transfer(t, client, gateway, 5000)
		if passed := get(b.Counters())(t); len(passed) != 1 || passed[0].Tx.Bytes < 5000 {
			t.Errorf("passed %v, want the later traffic", passed)
		}
		if now := get(b.Held())(t); now[0].Tx != held[0].Tx {
			t.Errorf("held %v, want still %v", now[0].Tx, held[0].Tx)
		}

		ok(t, b.Update([]policy.Span{tcp(one + "443")}, nil))
		wantCut(t, client, gateway)
		b.connect(one + "443") // and a new connection asks again
	})
}

func TestStandInsAndDatagramsAreNeverHeld(t *testing.T) {
	b := newHoldingFixture(t, nft.Config{Hold: time.Hour})
	b.wantRefused("tcp", standIn(0, 443))
	b.wantRefused("tcp", "198.18.0.1:443")
	b.wantRefused("udp", "192.0.2.1:443")
	b.wantOpen("tcp", "192.0.2.1:443")
}

func TestTheGatewayCanTurnAHeldConnectionAway(t *testing.T) {
	b := newHoldingFixture(t, nft.Config{Hold: time.Hour})
	client, gateway := b.connect("192.0.2.1:443")
	ok(t, errors.Join(gateway.SetLinger(0), gateway.Close()))
	if _, err := client.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the client read %v, want a reset", err)
	}
}

func TestAHeldConnectionIsCutWhenItsTimeIsUp(t *testing.T) {
	b := newHoldingFixture(t, nft.Config{Hold: time.Second})
	client, gateway := b.connect("192.0.2.1:443")
	go func() { _, _ = io.Copy(io.Discard, gateway) }() // ends when the test closes it
	testenv.Eventually(t, "the connection to be cut", func() bool {
		_, err := client.Write([]byte("x"))
		return errors.Is(err, unix.ECONNRESET)
	})
}

func TestHoldingIsBounded(t *testing.T) {
	b := newHoldingFixture(t, nft.Config{Hold: time.Hour, MaxAddresses: 1})
	_, first := b.connect("192.0.2.1:443")
	b.wantRefused("tcp", "192.0.2.2:443")
	for range nft.MaxHeld - 1 {
		b.connect("192.0.2.1:443")
	}
	b.wantRefused("tcp", "192.0.2.1:443")

	ok(t, errors.Join(first.SetLinger(0), first.Close()))
	testenv.Eventually(t, "a place to come free", func() bool { return b.reaches("tcp", "192.0.2.1:443") })
}
