package e2e

import (
	"net"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

func TestEgressURLAllowsOnlyItsSchemesPortAndDeniesItsWholeHost(t *testing.T) {
	s := harness.Start(t, harness.Config(`network: {floor: ["https://c.test"], deny: ["https://bad.wild.test"]}`))
	box := egressLaunch(t, s.Caller, "--allow", "https://a.test", "--allow", "http://b.test/", "--allow", "*.wild.test", "--deny", "https://own.wild.test")
	egressEqualList(t, "rules", box.allowed(), "!c.test:443", "a.test:443", "b.test:80", "*.wild.test")
	box.reaches("https://a.test/", "http://b.test/", "https://c.test/", "http://live.wild.test/")
	box.refuses("a.test", egressNotAllowed, "http://a.test/")
	box.refuses("b.test", egressNotAllowed, "https://b.test/")
	box.refuses("c.test", egressNotAllowed, "http://c.test/")

	box.refuses("bad.wild.test", egressOperator, "http://bad.wild.test/")
	box.refuses("own.wild.test", egressDenyRule, "http://own.wild.test/")
	box.Supctl("deny", "https://live.wild.test").OK()
	box.refuses("live.wild.test", egressDenyRule, "http://live.wild.test/")
	box.Supctl("revoke", "https://a.test").OK()
	box.refuses("a.test", egressNotAllowed, "https://a.test/")
}

func TestEgressInternationalNameWorksWhereverANameIsWritten(t *testing.T) {
	const written, ascii = "Bücher.wild.test", "xn--bcher-kva.wild.test"
	s := harness.Start(t, harness.Config("network: {deny: [müll.wild.test]}"))
	box := egressLaunch(t, s.Caller, "--allow", written, "--allow", "*.wild.test:443")
	egressEqualList(t, "rules", box.allowed(), ascii, "*.wild.test:443")
	box.Sh("LC_ALL=C.UTF-8 curl -sS http://" + written).WantOutHas(ascii + " / via ")
	box.refuses("xn--mll-hoa.wild.test", egressOperator, "https://xn--mll-hoa.wild.test/")
	box.Supctl("revoke", written).OK()
	box.refuses(ascii, egressNotAllowed, "http://"+ascii)

	asking := egressLaunch(t, s.Caller, "--ask")
	request := asking.held(ascii)
	asking.Supctl("approve", written).OK()
	request.Wait().WantOutHas(ascii)

	routeCaller(s).Sh("curl -sS "+routeURL, routeFlags(t, "https://"+written)...).WantOutHas(ascii)
	s.Sh("curl -sS $CORDON_BROKER_URL", "--broker", written+":80").WantOutHas(" via " + world.ServerA)
	s.Supctl("launch", "--allow", "a\u200db.test").WantCode(125).WantErr("not a valid international name")
}

func TestEgressResolvesThroughAServerThatRejectsEDNS(t *testing.T) {
	w := harness.World(t)
	server, err := w.ListenPacket("udp", world.Spare+":53")
	harness.Check(t, err)
	t.Cleanup(func() { _ = server.Close() })
	go func() {
		for buf := make([]byte, 512); ; {
			var m dnsmessage.Message
			n, from, err := server.ReadFrom(buf)
			if err != nil || m.Unpack(buf[:n]) != nil {
				return
			}
			if m.Response = true; len(m.Additionals) > 0 {
				m.RCode, m.Additionals = dnsmessage.RCodeFormatError, nil
			} else if q := m.Questions[0]; q.Type == dnsmessage.TypeA {
				m.Answers = append(m.Answers, dnsmessage.Resource{
					Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class},
					Body:   &dnsmessage.AResource{A: [4]byte(net.ParseIP(world.ServerA).To4())},
				})
			}
			reply, _ := m.Pack() // a reply that is lost fails the test
			_, _ = server.WriteTo(reply, from)
		}
	}()
	egressReplace(t, w.ResolvConf, "nameserver "+world.Spare+"\n")
	egressLaunch(t, harness.Start(t).Caller, "--allow", "old.test").reaches("http://old.test/")
}
