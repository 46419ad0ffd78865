package nameserver

import (
	"net/netip"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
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

func onlyA(q Question) ([]dnsmessage.ResourceBody, dnsmessage.RCode) {
	if q.Name != "a.test" {
		return nil, Unknown
	}
	return AddressRecord(q, netip.MustParseAddr("198.18.0.4")), Exists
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
