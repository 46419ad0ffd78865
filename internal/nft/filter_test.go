package nft_test

import (
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/test/testenv"
)

func TestOnlyTheListedAddressProtocolAndPortPass(t *testing.T) {
	eachFamily(t, func(t *testing.T, one, two string) {
		b := newFixture(t, nft.Config{}, tcp(one+"443"), udp(one+"123"))
		b.wantOpen("tcp", one+"443")
		b.wantOpen("udp", one+"123")
		b.wantRefused("udp", one+"443")
		b.wantRefused("tcp", one+"123")
		b.wantRefused("tcp", two+"443")
		b.wantRefused("udp", two+"123")
	})
}

func TestTheGatewaysOwnPortIsLikeAnyOther(t *testing.T) {
	port := ":" + strconv.Itoa(netns.ProxyPort)
	b := newFixture(t, nft.Config{}, tcp("192.0.2.1"+port), udp("192.0.2.1"+port))
	b.wantRefused("tcp", "198.18.0.1"+port)
	b.wantRefused("udp", "198.18.0.1"+port)
	b.wantOpen("tcp", "192.0.2.1"+port)
	b.exchange("192.0.2.1"+port, 1, 2)
	b.exchange("192.0.2.1"+port, 3, 4) // now with a reply socket on that port
}

func TestIPv6IsRefusedBeforeItsRulesExist(t *testing.T) {
	b := newFixture(t, nft.Config{})
	b.wantRefused("tcp", "[2001:db8::1]:443")
	b.wantRefused("udp", "[2001:db8::1]:443")
	if total := get(b.Refused())(t); total.Packets != 2 {
		t.Errorf("refused %d packets, want 2", total.Packets)
	}
	ok(t, b.Add(nft.Permanent(tcp("[2001:db8::1]:443"))...))
	b.wantOpen("tcp", "[2001:db8::1]:443")
}

func TestEveryRefusalIsAnsweredAtTheFirstPacket(t *testing.T) {
	eachFamily(t, func(t *testing.T, one, _ string) {
		b := newFixture(t, nft.Config{}, udp(one+"123"))
		const attempts = 200 // the kernel's ICMP limits would allow a burst of 6, or 50
		for range attempts {
			b.wantRefused("udp", one+"443")
			b.wantRefused("tcp", one+"443")
		}
		if total := get(b.Refused())(t); total.Packets != 2*attempts {
			t.Errorf("%d attempts took %d packets", 2*attempts, total.Packets)
		}
		b.wantOpen("udp", one+"123")
	})
}

func TestWithoutAGatewayAllowedTrafficIsRefused(t *testing.T) {
	b := newFixture(t, nft.Config{}, tcp("192.0.2.1:443"))
	b.wantOpen("tcp", "192.0.2.1:443")
	ok(t, b.listener.Close())
	b.wantRefused("tcp", "192.0.2.1:443")
}

func TestDatagramsLargerThanTheMTUPassWhole(t *testing.T) {
	eachFamily(t, func(t *testing.T, one, _ string) {
		newFixture(t, nft.Config{}, udp(one+"123")).exchange(one+"123", 65507, 65507)
	})
}

func TestRevokingCutsOpenConnectionsAndNoOthers(t *testing.T) {
	eachFamily(t, func(t *testing.T, one, two string) {
		b := newFixture(t, nft.Config{}, tcp(one+"443"), tcp(two+"443"))
		sender, senderGateway := b.connect(one + "443")
		idle, idleGateway := b.connect(one + "443")
		kept, keptGateway := b.connect(two + "443")
		transfer(t, sender, senderGateway, 100)

		ok(t, b.Update([]policy.Span{tcp(one + "443")}, nil))

		wantCut(t, sender, senderGateway)
		b.wantRefused("tcp", one+"443")
		transfer(t, kept, keptGateway, 100)

		// The gateway's reset gets through, and its data does not.
		get(idleGateway.Write([]byte("late")))(t)
		ok(t, errors.Join(idleGateway.SetLinger(0), idleGateway.Close()))
		if n, err := idle.Read(make([]byte, 4)); !errors.Is(err, unix.ECONNRESET) {
			t.Errorf("the idle client read %d bytes (%v), want a reset", n, err)
		}
	})
}

func TestTheGatewayCanSpeakOnlyAsAnAllowedHostThatWasSpokenTo(t *testing.T) {
	b := newFixture(t, nft.Config{}, udp("192.0.2.1:123"), udp("192.0.2.2:123"))
	b.exchange("192.0.2.1:123", 1, 1)
	for _, server := range []string{"192.0.2.1:124", "192.0.2.2:123", "192.0.2.3:123"} {
		err := b.reply(netip.MustParseAddrPort(server), netip.MustParseAddrPort("198.18.0.2:4000"), 1)
		if !errors.Is(err, unix.EPERM) {
			t.Errorf("sending as %s gave %v, want EPERM", server, err)
		}
	}
}

func TestAGrantExpiresWithNobodyWatching(t *testing.T) {
	b := newFixture(t, nft.Config{}, tcp("192.0.2.3:443"))
	long := nft.Element{Span: tcp("192.0.2.1:443"), Timeout: time.Hour}
	ok(t, b.Add(long))
	client, gateway := b.connect("192.0.2.1:443")
	if left := get(b.Elements())(t)[0].Timeout; left > time.Hour || left < time.Hour-testenv.Patience {
		t.Errorf("%s is left of an hour's grant", left)
	}

	short := nft.Element{Span: long.Span, Timeout: 200 * time.Millisecond}
	belowOneTick := nft.Element{Span: tcp("192.0.2.2:443"), Timeout: time.Nanosecond}
	ok(t, b.Update([]policy.Span{long.Span}, []nft.Element{short, belowOneTick}))
	ok(t, b.Close())

	testenv.Eventually(t, "the grant to expire", func() bool { return !b.reaches("tcp", "192.0.2.1:443") })
	wantCut(t, client, gateway)
	b.wantRefused("tcp", "192.0.2.2:443")
	b.wantOpen("tcp", "192.0.2.3:443")
}

func TestAnExpiredGrantIsNotMistakenForItsNeighbours(t *testing.T) {
	// Enough ports of one address to need several vectors of the kernel's
	// bitmaps, with the grants among them.
	var elements []nft.Element
	for port := range 600 {
		elements = append(elements, nft.Element{Span: tcp("192.0.2.1:" + strconv.Itoa(1+2*port))})
	}
	grants := []int{0, 300, 599}
	for _, i := range grants {
		elements[i].Timeout = time.Millisecond
	}
	b := newFixture(t, nft.Config{})
	ok(t, b.Add(elements...))
	testenv.Eventually(t, "the grants to expire", func() bool { return len(get(b.Elements())(t)) == len(elements)-len(grants) })
	for range 3 {
		for _, i := range grants {
			b.wantRefused("tcp", "192.0.2.1:"+strconv.Itoa(1+2*i))
			b.wantRefused("tcp", "192.0.2.1:2")
			b.wantRefused("tcp", "192.0.2.2:1001")
			b.wantOpen("tcp", "192.0.2.1:1001")
		}
	}
}

func TestAnExpiredGrantCanBeRemovedAndGivenAgain(t *testing.T) {
	b := newFixture(t, nft.Config{})
	s := tcp("192.0.2.1:443")
	for _, remove := range [][]policy.Span{{s}, nil} {
		ok(t, b.Update([]policy.Span{s}, []nft.Element{{Span: s, Timeout: time.Millisecond}}))
		testenv.Eventually(t, "the grant to expire", func() bool { return len(get(b.Elements())(t)) == 0 })
		ok(t, b.Update(remove, nft.Permanent(s)))
		b.wantOpen("tcp", "192.0.2.1:443")
	}
}

func TestAFailedUpdateChangesNothingAndTheNextWorks(t *testing.T) {
	wide, other := through(tcp("192.0.2.1:1"), "192.0.2.9", 100), tcp("192.0.2.20:443")
	b := newFixture(t, nft.Config{}, wide, other)
	for name, c := range map[string]struct{ remove, add []policy.Span }{
		"overlap":            {[]policy.Span{other}, []policy.Span{tcp("[2001:db8::1]:1"), through(tcp("192.0.2.5:5"), "192.0.2.10", 200)}},
		"inside an element":  {nil, []policy.Span{tcp("192.0.2.1:5")}},
		"around an element":  {nil, []policy.Span{through(tcp("192.0.2.19:1"), "192.0.2.21", 500)}},
		"part of an element": {[]policy.Span{other, tcp("192.0.2.1:1")}, nil},
		"reversed addresses": {[]policy.Span{other}, []policy.Span{through(tcp("192.0.2.99:1"), "192.0.2.98", 1)}},
		"reversed ports":     {nil, []policy.Span{through(tcp("192.0.2.99:2"), "192.0.2.99", 1)}},
		"mixed families":     {nil, []policy.Span{through(tcp("192.0.2.99:1"), "2001:db8::1", 1)}},
		"another protocol":   {nil, []policy.Span{span(unix.IPPROTO_SCTP, "192.0.2.99:1")}},
		"zero span":          {nil, []policy.Span{{}}},
	} {
		if err := b.Update(c.remove, nft.Permanent(c.add...)); err == nil {
			t.Errorf("%s: the update succeeded", name)
		}
		if got := get(b.Elements())(t); !slices.Equal(got, nft.Permanent(wide, other)) {
			t.Fatalf("%s: the elements are now %v", name, got)
		}
	}
	ok(t, b.Update([]policy.Span{other}, nft.Permanent(wide, tcp("[2001:db8::1]:1"))))
	b.wantRefused("tcp", "192.0.2.20:443")
	b.wantOpen("tcp", "[2001:db8::1]:1")
}

func TestAnUpdateNeverClosesWhatStaysAllowedNorOpensTheRest(t *testing.T) {
	// 192.0.2.1:123 is allowed throughout, by elements that replace each other.
	before := []policy.Span{through(udp("192.0.2.1:100"), "192.0.2.1", 200)}
	after := []policy.Span{through(udp("192.0.2.1:100"), "192.0.2.1", 150)}
	for i := range 20 {
		before = append(before, tcp(standIn(i, 80)))
		after = append(after, tcp(standIn(i, 443)))
	}
	b := newFixture(t, nft.Config{}, append(before, udp("192.0.2.2:123"))...)
	replaced := closeLater(t, get(b.dial("udp", "192.0.2.1:123"))(t))
	untouched := closeLater(t, get(b.dial("udp", "192.0.2.2:123"))(t))
	unlisted := closeLater(t, get(b.dial("udp", "192.0.2.3:123"))(t))

	done := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		defer close(done)
		for range 50 {
			if err := b.Update(before, nft.Permanent(after...)); err != nil {
				t.Error(err)
				return
			}
			before, after = after, before
		}
	})
	for sending := true; sending; {
		select {
		case <-done:
			sending = false
		default:
		}
		// What became of these is read from the kernel below.
		_, _ = replaced.Write(nil)
		_, _ = untouched.Write(nil)
		_, _ = unlisted.Write(nil)
	}
	wg.Wait()

	if got := get(b.DrainRefusals())(t); len(got) != 1 || got[0].Addr != addrOf("192.0.2.3:") {
		t.Errorf("refused %v, want 192.0.2.3 alone", got)
	}
	if got := get(b.Counters())(t); len(got) != 2 || got[1].Addr != addrOf("192.0.2.2:") {
		t.Errorf("passed %v, want 192.0.2.1 and 192.0.2.2 alone", got)
	}
}

func TestTenThousandElementsAreAllStoredAndAllRemoved(t *testing.T) {
	const n = 10_000
	var spans []policy.Span
	for i := range n {
		spans = append(spans, tcp(standIn(i, uint16(1+i))))
	}
	for i := range 1000 { // the largest kind, to fill a message
		spans = append(spans, udp("[2001:db8::1]:"+strconv.Itoa(1+2*i)))
	}
	b := newFixture(t, nft.Config{}, spans...)
	if got := get(b.Elements())(t); !slices.Equal(got, nft.Permanent(spans...)) {
		t.Fatalf("the kernel's %d elements differ from the %d given", len(got), len(spans))
	}
	for _, i := range []int{0, 511, 512, 5000, n - 1} {
		b.wantOpen("tcp", standIn(i, uint16(1+i)))
		b.wantRefused("tcp", standIn(i, uint16(2+i)))
	}
	ok(t, b.Update(spans[1:], nil))
	if got := get(b.Elements())(t); !slices.Equal(got, nft.Permanent(spans[0])) {
		t.Errorf("%d elements are left, want the first alone", len(got))
	}
}

type ownNamespace struct{}

func (ownNamespace) Do(fn func() error) error { return fn() }

// The test runs itself in a namespace of its own, so that a broken guard would
// not filter the machine.
func TestTheProcesssOwnNamespaceIsRefused(t *testing.T) {
	if !inOwnNamespace(t) {
		return
	}
	if _, err := create(ownNamespace{}, nft.Config{Port: 1}, nil); err == nil || !strings.Contains(err.Error(), "host's") {
		t.Errorf("Create gave %v, want a refusal", err)
	}
	newFixture(t, nft.Config{}, tcp("192.0.2.1:443")).wantOpen("tcp", "192.0.2.1:443")
	if tables, _ := readRuleset(t); len(tables) != 0 {
		t.Errorf("the process's namespace has %d tables", len(tables))
	}
}
