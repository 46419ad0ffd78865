package gateway

import (
	"fmt"
	"io"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cordon/cordon/internal/model/policy"
)

func packQuery(t testing.TB, header dnsmessage.Header, class dnsmessage.Class, names ...string) []byte {
	message := dnsmessage.Message{Header: header}
	for _, name := range names {
		message.Questions = append(message.Questions, dnsmessage.Question{Name: dnsmessage.MustNewName(name), Type: dnsmessage.TypeA, Class: class})
	}
	packed, err := message.Pack()
	if err != nil {
		t.Fatal(err)
	}
	return packed
}

func onlyA(q question) (dnsmessage.ResourceBody, dnsmessage.RCode) {
	if q.name != "a.test" {
		return nil, unknown
	}
	return addressRecord(q, netip.MustParseAddr("198.18.0.4")), exists
}

func TestOddQueriesGetTheUsualCodes(t *testing.T) {
	const in = dnsmessage.ClassINET
	for want, query := range map[dnsmessage.RCode][]byte{
		dnsmessage.RCodeSuccess:        packQuery(t, dnsmessage.Header{}, in, "A.tEst."),
		dnsmessage.RCodeNameError:      packQuery(t, dnsmessage.Header{}, in, "b.test."),
		dnsmessage.RCodeFormatError:    packQuery(t, dnsmessage.Header{}, in, "a.test.", "b.test."),
		dnsmessage.RCodeNotImplemented: packQuery(t, dnsmessage.Header{OpCode: 5}, in, "a.test."),
		dnsmessage.RCodeRefused:        packQuery(t, dnsmessage.Header{}, dnsmessage.ClassCHAOS, "a.test."),
	} {
		var reply dnsmessage.Message
		if err := reply.Unpack(answerQuery(query, maxDatagram, onlyA)); err != nil || reply.RCode != want {
			t.Errorf("got %v, %v; want %v", reply.RCode, err, want)
		}
		if want == dnsmessage.RCodeSuccess && reply.Answers[0].Header.Name.String() != "A.tEst." {
			t.Errorf("the answer is about %v, not the name as it was spelt", reply.Answers[0].Header.Name)
		}
	}
	if answerQuery(packQuery(t, dnsmessage.Header{Response: true}, in, "a.test."), maxDatagram, onlyA) != nil {
		t.Error("a response was answered")
	}
}

func FuzzEveryReplyIsWellFormedAndFits(f *testing.F) {
	query := packQuery(f, dnsmessage.Header{ID: 7}, dnsmessage.ClassINET, "a.test.")
	f.Add(query)
	f.Add(query[:len(query)-3])
	f.Add(append(query[:12:12], 0xc0, 12, 0, 1, 0, 1)) // a name that points to itself
	f.Fuzz(func(t *testing.T, query []byte) {
		packed := answerQuery(query, maxDatagram, onlyA)
		if packed == nil {
			return
		}
		var reply dnsmessage.Message
		if err := reply.Unpack(packed); err != nil || !reply.Response || len(packed) > maxDatagram || string(packed[:2]) != string(query[:2]) {
			t.Fatalf("got %v, %v", reply, err)
		}
	})
}

func FuzzAProxysReplyIsReadExactly(f *testing.F) {
	for reply, want := range map[string]int{
		"HTTP/1.1 200 OK\r\nVia: x\r\n\r\n":                200,
		"HTTP/1.0 403 No\n\n":                              403,
		"HTTP/1.1 100 Go on\r\n\r\nHTTP/1.1 200\r\n\r\n":   200,
		"SSH-2.0\r\n\r\n":                                  0,
		"HTTP/1.1 x\r\n\r\n":                               0,
		"HTTP/1.1 200 OK\r\n" + strings.Repeat("x", 20000): 0,
	} {
		r := strings.NewReader(reply + "greeting")
		status, err := readProxyReply(r)
		if rest, _ := io.ReadAll(r); status != want || (err == nil) != (want != 0) || err == nil && string(rest) != "greeting" {
			f.Errorf("%.40q: got %d, %v, and %.40q was left", reply, status, err, rest)
		}
		f.Add(reply)
	}
	f.Fuzz(func(t *testing.T, reply string) {
		r := strings.NewReader(reply)
		status, err := readProxyReply(r)
		if read := reply[:len(reply)-r.Len()]; len(read) > maxProxyReply || err == nil && (status < 200 || !strings.HasSuffix(read, "\n")) {
			t.Fatalf("got %d after %q", status, read)
		}
	})
}

func FuzzTextIsMadePrintableAndShort(f *testing.F) {
	f.Add("a\x1b[2J\xff")
	f.Add(strings.Repeat("\xff", 300))
	f.Fuzz(func(t *testing.T, text string) {
		if got := printable(text); len(got) > MaxText || strings.ContainsFunc(got, func(c rune) bool { return c < ' ' || c > '~' }) {
			t.Fatalf("got %q", got)
		}
	})
}

func TestAFloodOfHostsIsFoldedIntoOneBatch(t *testing.T) {
	r := newSupervisor(0).reports
	r.supervisor.current.Store(&session{})
	kinds := []Kind{LookedUp, Connected, UpstreamFailed, RefusedHostQuota, RefusedTotalQuota, RefusedFlows}
	for i := range 1000 {
		for _, kind := range kinds {
			r.note(Occurrence{Kind: kind, Target: policy.Target{Name: fmt.Sprintf("n%d.test", i)}})
		}
	}
	total := 0
	for _, report := range r.pending {
		total += int(report.Count)
	}
	if len(r.pending) > MaxReports || total != 1000*len(kinds) {
		t.Errorf("%d reports stand for %d occurrences", len(r.pending), total)
	}
}
