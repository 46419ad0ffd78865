package egress

import (
	"io"
	"net"
	"testing"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/test/world"
)

// sink returns a port of a.test's server, and a way to send to it that returns
// how many bytes arrived.
func (b *fixture) sink() func(host string, size int) int64 {
	arrived := make(chan int64)
	port := serveA(b.t, func(c net.Conn) {
		n, _ := io.Copy(io.Discard, c)
		arrived <- n
	})
	return func(host string, size int) int64 {
		conn := b.connect(host + ":" + port)
		_, _ = conn.Write(make([]byte, size)) // the quota may cut it short
		_ = conn.CloseWrite()
		return <-arrived
	}
}

func TestQuotasAreExactAndOutliveTheGateway(t *testing.T) {
	const perHost, total = 3_000_001, 4_000_003
	cfg := allowing("a.test", "b.test")
	cfg.MaxSendBytesPerHost, cfg.MaxSendBytes = perHost, total
	b := newFixture(t, cfg)
	send := b.sink()
	if got := send("a.test", 1000); got != 1000 || b.counter("a.test").QuotaUsedBytes != 1000 {
		t.Fatalf("%d bytes arrived, and the counter is %+v", got, b.counter("a.test"))
	}
	b.killGateway()
	if got := send("a.test", 8<<20); got != perHost-1000 {
		t.Errorf("%d bytes arrived, want the %d that were left", got, perHost-1000)
	}
	b.refused("a.test", events.QuotaReached, "")
	b.killGateway()
	if got := send("a.test", 1); got != 0 {
		t.Errorf("%d more arrived", got)
	}
	if got := send("b.test", 8<<20); got != total-perHost {
		t.Errorf("%d bytes arrived, want the %d that were left in all", got, total-perHost)
	}
	b.refused("b.test", events.QuotaReached, "")
	if c := must(b.Counters())(t); c.QuotaUsedBytes != total || c.Hosts[0].QuotaUsedBytes != perHost {
		t.Errorf("got %+v", c)
	}
	if got := must(io.ReadAll(b.connect("a.test:2222")))(t); string(got) != world.Greeting {
		t.Errorf("got %q, though receiving is free", got)
	}
}

func TestDatagramsCountAgainstTheQuota(t *testing.T) {
	cfg := allowing("a.test:7/udp")
	cfg.MaxSendBytes = 10
	b := newFixture(t, cfg)
	conn := must(b.dial("udp", "a.test:7"))(t)
	expectEcho(t, conn, "1234567")
	must(io.WriteString(conn, "dropped"))(t)
	expectEcho(t, conn, "890")
	if e := b.awaitEvent(events.Refused, "a.test"); e.Reason != events.QuotaReached {
		t.Errorf("got %+v", e)
	}
}
