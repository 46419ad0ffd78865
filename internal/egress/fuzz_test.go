package egress

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/ipc"
)

func gatewaySeeds(t testing.TB) (seeds []string) {
	a := policy.Target{Name: "a.test", Protocol: policy.TCP, Port: 80}
	other := policy.Target{Addr: netip.MustParseAddr("192.0.2.11"), Protocol: policy.TCP, Port: 80}
	line := func(r gatewaymsg.Request) string { return asJSON(t, r) + "\n" }
	for _, op := range []gatewaymsg.Op{
		gatewaymsg.OpAck, gatewaymsg.OpLookup, gatewaymsg.OpAsk, gatewaymsg.OpRelease, gatewaymsg.OpReadmit,
		gatewaymsg.OpSlot, gatewaymsg.OpReplySocket, gatewaymsg.OpBroker, gatewaymsg.OpResolverFiles,
	} {
		for _, target := range []policy.Target{a, other, {Name: "bad.test"}} {
			seeds = append(seeds, line(gatewaymsg.Request{Op: gatewaymsg.OpLookup, ID: 1, Target: a})+
				line(gatewaymsg.Request{Op: op, ID: 2, Target: target, Count: 1, Left: time.Minute})+
				line(gatewaymsg.Request{Op: gatewaymsg.OpRelease, Target: target}))
		}
	}
	for _, kind := range []gatewaymsg.Kind{
		gatewaymsg.LookedUp, gatewaymsg.Connected, gatewaymsg.UpstreamFailed, gatewaymsg.BrokerFailed, gatewaymsg.RefusedByRules,
		gatewaymsg.RefusedQuery, gatewaymsg.RefusedByGuard, gatewaymsg.RefusedName, gatewaymsg.RefusedUnreadable, gatewaymsg.RefusedUnanswered,
		gatewaymsg.RefusedHostQuota, gatewaymsg.RefusedConnections, gatewaymsg.RouteAnswered, gatewaymsg.RefusedRoute, gatewaymsg.RefusedBudget,
	} {
		o := gatewaymsg.Occurrence{Kind: kind, Target: a, Via: other, Address: netip.MustParseAddr("10.77.0.10"), Detail: "\x1b[2J"}
		routed := o
		routed.Route = "model"
		seeds = append(seeds, line(gatewaymsg.Request{Op: gatewaymsg.OpReport, ID: 1, Reports: []gatewaymsg.Report{
			{Occurrence: o, Count: 2}, {Occurrence: gatewaymsg.Occurrence{Kind: kind}, Count: 1}, {Occurrence: routed, Count: 1},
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
		g := newFakeGateway(t, n)
		n.gateway = &gatewayproc.Gateway{Session: g.session}
		before := asJSON(t, n.Rules())

		const onePacket = 60 << 10
		for line := range bytes.Lines(script[:min(len(script), onePacket)]) {
			must(g.peer.File().Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(line))), line...)))(t)
			r, replies, _, err := g.serve()
			if err != nil && !errors.Is(err, ipc.ErrProtocol) {
				t.Fatalf("%q gave %v", line, err)
			}
			for _, reply := range replies {
				allowed := r.Target.Name == "a.test" || r.Op == gatewaymsg.OpLookup && r.Target.Name != "bad.test"
				if reply.OK && !allowed && r.Op != gatewaymsg.OpReport && r.Op != gatewaymsg.OpResolverFiles {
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
