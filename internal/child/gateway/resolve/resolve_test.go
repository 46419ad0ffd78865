package resolve

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestMain(m *testing.M) { world.Main(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newResolver returns a resolver, and a way to replace its files by rename.
func newResolver(t *testing.T, resolvConf string) (*Resolver, func(name, content string)) {
	world.Get(t)
	dir := t.TempDir()
	replace := func(name, content string) {
		check(t, os.WriteFile(filepath.Join(dir, "new"), []byte(content), 0o600))
		check(t, os.Rename(filepath.Join(dir, "new"), filepath.Join(dir, name)))
	}
	replace("hosts", "")
	replace("resolv.conf", resolvConf)
	return New(func() (*os.File, *os.File, bool) {
		hosts, err := os.Open(filepath.Join(dir, "hosts"))
		check(t, err)
		conf, err := os.Open(filepath.Join(dir, "resolv.conf"))
		check(t, err)
		return hosts, conf, true
	}), replace
}

func replyTo(query dnsmessage.Message, ttl uint32) dnsmessage.Message {
	q := query.Questions[0]
	reply := dnsmessage.Message{Header: dnsmessage.Header{ID: query.ID, Response: true}, Questions: query.Questions}
	if q.Type == dnsmessage.TypeA {
		header := dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class, TTL: ttl}
		reply.Answers = []dnsmessage.Resource{{Header: header, Body: &dnsmessage.AResource{A: [4]byte{192, 0, 2, 99}}}}
	}
	return reply
}

// serve runs a name server on the spare address, and returns its line of resolv.conf.
func serve(t *testing.T, answer func(dnsmessage.Message) []dnsmessage.Message) string {
	conn, err := world.Get(t).ListenPacket("udp", net.JoinHostPort(world.Spare, "53"))
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for buf := make([]byte, maxDatagram); ; {
			var query dnsmessage.Message
			n, from, err := conn.ReadFrom(buf)
			if err != nil || query.Unpack(buf[:n]) != nil {
				return
			}
			for _, reply := range answer(query) {
				packed, _ := reply.Pack()
				_, _ = conn.WriteTo(packed, from)
			}
		}
	}()
	return "nameserver " + world.Spare + "\n"
}

func expectAddrs(t *testing.T, r *Resolver, name, want string) {
	t.Helper()
	if addrs, err := r.Lookup(t.Context(), name); err != nil || fmt.Sprint(addrs) != want {
		t.Fatalf("%s: got %v, %v; want %s", name, addrs, err, want)
	}
}

func TestTheHostsFileComesFirstAndIsFollowedAcrossARename(t *testing.T) {
	r, replace := newResolver(t, world.DefaultResolvConf)
	expectAddrs(t, r, "a.test", "[192.0.2.10]")
	if _, err := r.Lookup(t.Context(), "new.test"); !errors.Is(err, ErrNotFound) {
		t.Fatal(err)
	}
	replace("hosts", "2001:db8::1 a.test\n2001:db8::2 a.test\n::ffff:192.0.2.1 new.test A.Test. # b.test\nbad c.test\n")
	testenv.Eventually(t, "the new file", func() bool { _, err := r.Lookup(t.Context(), "new.test"); return err == nil })
	expectAddrs(t, r, "a.test", "[192.0.2.1 2001:db8::1 2001:db8::2]")
	expectAddrs(t, r, "b.test", "[192.0.2.10]")
}

func TestAnswersAreCachedForTheirTTL(t *testing.T) {
	var asked atomic.Int32
	r, _ := newResolver(t, serve(t, func(q dnsmessage.Message) []dnsmessage.Message {
		asked.Add(1)
		if strings.HasPrefix(q.Questions[0].Name.String(), "brief.") {
			return []dnsmessage.Message{replyTo(q, 0)}
		}
		return []dnsmessage.Message{replyTo(q, 3600)}
	}))
	for _, name := range []string{"lasting.test", "lasting.test", "brief.test", "brief.test"} {
		expectAddrs(t, r, name, "[192.0.2.99]")
	}
	testenv.Eventually(t, "two queries for each of three lookups", func() bool { return asked.Load() == 6 })
	if left := time.Until(r.cache["lasting.test"].expires); left > maxTTL {
		t.Errorf("it is cached for %v", left)
	}
}

func TestStrayRepliesAndASilentFamilyDoNoHarm(t *testing.T) {
	r, _ := newResolver(t, "options timeout:30\n"+serve(t, func(q dnsmessage.Message) []dnsmessage.Message {
		stray := dnsmessage.Message{Header: dnsmessage.Header{ID: q.ID + 1, Response: true, RCode: dnsmessage.RCodeNameError}, Questions: q.Questions}
		if q.Questions[0].Type == dnsmessage.TypeAAAA {
			return nil
		}
		return []dnsmessage.Message{stray, replyTo(q, 0)}
	}))
	began := time.Now()
	expectAddrs(t, r, "x.test", "[192.0.2.99]")
	if took := time.Since(began); took > 20*time.Second {
		t.Errorf("it waited %v for the other family", took)
	}
}

func TestAFailingServerGivesWayToTheNext(t *testing.T) {
	failing := serve(t, func(q dnsmessage.Message) []dnsmessage.Message {
		return []dnsmessage.Message{{Header: dnsmessage.Header{ID: q.ID, Response: true, RCode: dnsmessage.RCodeServerFailure}, Questions: q.Questions}}
	})
	r, _ := newResolver(t, failing+world.DefaultResolvConf)
	expectAddrs(t, r, "v6.test", "[2001:db8::10]")
	r, _ = newResolver(t, failing)
	if _, err := r.Lookup(t.Context(), "a.test"); err == nil || !strings.Contains(err.Error(), "ServerFailure") {
		t.Errorf("got %v", err)
	}
}

func TestALongAnswerArrivesFromAServerWithNoTCP(t *testing.T) {
	r, _ := newResolver(t, serve(t, func(q dnsmessage.Message) []dnsmessage.Message {
		reply := replyTo(q, 0)
		if len(q.Additionals) == 0 {
			reply.Truncated, reply.Answers = true, nil
		}
		return []dnsmessage.Message{reply}
	}))
	expectAddrs(t, r, "long.test", "[192.0.2.99]")
}

func TestOneSlowNameDoesNotBlindGlance(t *testing.T) {
	r, _ := newResolver(t, serve(t, func(q dnsmessage.Message) []dnsmessage.Message {
		if strings.HasPrefix(q.Questions[0].Name.String(), "slow.") {
			return nil
		}
		return []dnsmessage.Message{replyTo(q, 0)}
	}))
	if slow, other := r.QuickLookup(t.Context(), "slow.test"), r.QuickLookup(t.Context(), "other.test"); len(slow) != 0 || len(other) != 1 {
		t.Errorf("got %v and %v", slow, other)
	}
}

func TestResolvConfIsReadAsTheCLibraryDoes(t *testing.T) {
	c := parseConfig("# nameserver 192.0.2.9\nnameserver 192.0.2.1 ; x\nnameserver bad\nnameserver fe80::1%eth0\nsearch x\noptions timeout:99 attempts:0 use-vc\n")
	want := []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:53"), netip.MustParseAddrPort("[fe80::1%eth0]:53")}
	if !slices.Equal(c.servers, want) || c.timeout != 30*time.Second || c.attempts != 1 || !c.tcp {
		t.Errorf("got %+v", c)
	}
}

func FuzzFilesAlwaysGiveSomethingUsable(f *testing.F) {
	f.Add("nameserver ::1\noptions timeout:-1 attempts:9\n")
	f.Add("fe80::1%lo A.test b.test. #\n::ffff:192.0.2.1 c\n")
	f.Fuzz(func(t *testing.T, text string) {
		if c := parseConfig(text); len(c.servers) == 0 || len(c.servers) > maxServers || c.timeout <= 0 || c.attempts <= 0 {
			t.Fatalf("got %+v", c)
		}
		for name, addrs := range parseHosts(text) {
			if len(addrs) > maxAddrs || slices.ContainsFunc(addrs, func(a netip.Addr) bool { return !a.IsValid() || a.Is4In6() || a.Zone() != "" }) {
				t.Fatalf("%s has %v", name, addrs)
			}
		}
	})
}

func FuzzOnlyAnAnswerToTheQueryGivesAddresses(f *testing.F) {
	q := query{7, dnsmessage.Question{Name: dnsmessage.MustNewName("a.test."), Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}}
	reply := replyTo(dnsmessage.Message{Header: dnsmessage.Header{ID: q.id}, Questions: []dnsmessage.Question{q.question}}, 1<<31)
	packed, err := reply.Pack()
	check(f, err)
	f.Add(packed)
	f.Add(packed[:len(packed)-1])
	f.Fuzz(func(t *testing.T, message []byte) {
		began := time.Now()
		a := answer{expires: began.Add(time.Hour)}
		err := q.read(message, &a)
		if len(a.records) > 0 || len(a.addrs) > 0 && (err != nil || message[1] != 7 || a.expires.Before(began) || time.Until(a.expires) > maxTTL) {
			t.Fatalf("got %+v, %v", a, err)
		}
	})
}
