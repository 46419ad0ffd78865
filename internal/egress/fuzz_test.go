package egress

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/ipc"
)

func gatewaySeeds(t testing.TB) (seeds []string) {
	a := policy.Target{Name: "a.test", Protocol: policy.TCP, Port: 80}
	other := policy.Target{Addr: netip.MustParseAddr("192.0.2.11"), Protocol: policy.TCP, Port: 80}
	line := func(r gateway.Request) string { return asJSON(t, r) + "\n" }
	for _, op := range []gateway.Op{
		gateway.OpAck, gateway.OpLookup, gateway.OpAsk, gateway.OpRelease, gateway.OpReadmit,
		gateway.OpSlot, gateway.OpReplySocket, gateway.OpBroker, gateway.OpResolverFiles,
	} {
		for _, target := range []policy.Target{a, other, {Name: "bad.test"}} {
			seeds = append(seeds, line(gateway.Request{Op: gateway.OpLookup, ID: 1, Target: a})+
				line(gateway.Request{Op: op, ID: 2, Target: target, Count: 1, Left: time.Minute})+
				line(gateway.Request{Op: gateway.OpRelease, Target: target}))
		}
	}
	for _, kind := range []gateway.Kind{
		gateway.LookedUp, gateway.Connected, gateway.UpstreamFailed, gateway.BrokerFailed, gateway.RefusedByRules,
		gateway.RefusedQuery, gateway.RefusedByGuard, gateway.RefusedName, gateway.RefusedUnreadable, gateway.RefusedUnanswered,
		gateway.RefusedHostQuota, gateway.RefusedConnections, gateway.RouteAnswered, gateway.RefusedRoute, gateway.RefusedBudget,
	} {
		o := gateway.Occurrence{Kind: kind, Target: a, Via: other, Address: netip.MustParseAddr("10.77.0.10"), Detail: "\x1b[2J"}
		routed := o
		routed.Route = "model"
		seeds = append(seeds, line(gateway.Request{Op: gateway.OpReport, ID: 1, Reports: []gateway.Report{
			{Occurrence: o, Count: 2}, {Occurrence: gateway.Occurrence{Kind: kind}, Count: 1}, {Occurrence: routed, Count: 1},
		}}))
	}
	return append(seeds, "", "null", `{"Op":"lookup","Run":"sh"}`, `{"Op":"slot","Target":{"Addr":"::ffff:192.0.2.1%x"}}`)
}

// FuzzGatewayMessages plays a gateway that has been taken over, with a message
// for each line. Whatever it says, it gets nothing that the policy forbids.
func FuzzGatewayMessages(f *testing.F) {
	for _, seed := range gatewaySeeds(f) {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		// It has no namespace, so nothing here needs privilege.
		cfg := asking("a.test")
		cfg.Request.Deny, cfg.Request.AllowPrivate = rules("bad.test"), prefixes("10.77.0.0/24")
		cfg.Routes = []route.Route{{Name: "model"}}
		cfg.Record = func(e events.Event) {
			if e.Type == events.PolicyChanged || e.Type == events.Ended || e.Reason == events.Approved {
				t.Errorf("the gateway caused %+v", e)
			}
		}
		n := must(New(cfg))(t)
		defer n.Close()
		n.cfg.Broker = &Broker{Upstream: "localhost:1"}
		session, peer, err := ipc.Pair(gatewayLimits())
		check(t, err)
		defer peer.Close()
		defer session.Close()
		c := &child{session: session, stop: func() {}}
		c.ctx, c.cancel = context.WithCancelCause(t.Context())
		n.gateway = c
		before := asJSON(t, n.Rules())

		const onePacket = 60 << 10
		for line := range bytes.Lines(script[:min(len(script), onePacket)]) {
			must(peer.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(line))), line...)))(t)
			r, err := n.serveRequest(c)
			if err != nil && !errors.Is(err, ipc.ErrProtocol) {
				t.Fatalf("%q gave %v", line, err)
			}
			for _, e := range c.take() {
				c.discard(e)
				allowed := r.Target.Name == "a.test" || r.Op == gateway.OpLookup && r.Target.Name != "bad.test"
				if e.order.Reply.OK && !allowed && r.Op != gateway.OpReport && r.Op != gateway.OpResolverFiles {
					t.Errorf("%+v was granted", r)
				}
			}
			if err != nil {
				break
			}
		}
		n.Suggest()
		if after := asJSON(t, n.Rules()); after != before {
			t.Errorf("the rules became %s", after)
		}
	})
}
