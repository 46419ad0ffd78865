package e2e

import (
	"fmt"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// held starts a request, and returns once it is the only one that awaits an answer.
func (b egressBox) held(host string) *harness.Process {
	b.t.Helper()
	request := b.Background("exec", append([]string{"--"}, egressCurl("http://"+host)...)...)
	testenv.Eventually(b.t, "an ask for "+host, func() bool {
		if request.Ended() {
			b.t.Fatalf("the request was not held: %s", request.Wait())
		}
		asks := b.Inspect().Sandbox.GetAsks()
		return len(asks) == 1 && asks[0].GetHost() == host && asks[0].GetPort() == 80
	})
	return request
}

func TestEgressAskHoldsARequestUntilItIsApproved(t *testing.T) {
	s := harness.Start(t)
	for _, host := range []string{"held.wild.test", world.ServerA} {
		t.Run(host, func(t *testing.T) {
			box := egressLaunch(t, s.Caller, "--ask", "--allow", "c.test")
			s.World.ResetLogs()
			request := box.held(host)
			egressEqual(t, "the port asked for", box.AwaitEvent(egressAsked, host).GetPort(), 80)
			box.reaches("http://c.test/")
			egressEqual(t, "connections before the answer", s.World.Connections(world.ServerA+":80"), 0)
			egressWantUnasked(t, host)
			box.user.As(harness.Bob).Supctl("approve", box.ID, host).WantCode(125)

			box.Supctl("approve", host).OK()
			request.Wait().WantCode(0).WantOutHas(" via ")
			egressEqual(t, "the answer", box.AwaitEvent(egressAnswered, host).GetReason(), cordonv1.EventReason_EVENT_REASON_APPROVED)

			request = box.held(host)
			box.Supctl("approve", host+":80", "--always").OK()
			request.Wait().WantCode(0).WantOutHas(" via ")
			box.reaches("http://" + host)
			box.Supctl("approve", host).WantCode(125).WantErr(host, "waiting")
		})
	}
}

func TestEgressAskRejectionHoldsForNowOrForGood(t *testing.T) {
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--ask")
	s.World.ResetLogs()
	for _, flags := range [][]string{{"a.test"}, {"a.test", "--always"}} {
		request := box.held("a.test")
		box.Supctl("reject", flags...).OK()
		request.Wait().WantFailure().WantErr("a.test:80", "rejected")
	}
	box.refuses("a.test", egressRejected, "http://a.test/")
	egressEqual(t, "connections that got out", s.World.Connections(), 0)

	request := box.held("b.test")
	box.Supctl("allow", "b.test").OK()
	request.Wait().WantCode(0).WantOutHas("b.test / via")
}

func TestEgressAskWithNoAnswerIsARefusal(t *testing.T) {
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--ask", "--ask-timeout", "200ms", "--allow", "c.test")
	s.World.ResetLogs()
	box.refuses("a.test", egressNoAnswer, "http://a.test/")
	box.Supctl("approve", "a.test").WantCode(125)
	egressEqual(t, "connections that got out", s.World.Connections(), 0)
	box.reaches("http://c.test/")
}

func TestEgressAskOffersNothingThatNoRuleCouldAllow(t *testing.T) {
	s := harness.Start(t, harness.Config(`network: {deny: [bad.wild.test], ceiling: {rules: ["*.wild.test", "a.test:443", mirror.test]}}`))
	box := egressLaunch(t, s.Caller, "--ask", "--ask-timeout", "1h", "--deny", "mine.wild.test")
	box.refuses("c.test", egressOperator, "http://c.test/")
	box.refuses("a.test", egressOperator, "http://a.test/")
	box.refuses(world.ServerA, egressOperator, "http://"+world.ServerA)
	box.refuses("bad.wild.test", egressOperator, "http://bad.wild.test/")
	box.refuses("mine.wild.test", egressDenyRule, "http://mine.wild.test/")

	request := box.held("mirror.test")
	box.Supctl("approve", "mirror.test").OK()
	request.Wait().WantFailure().WantErr("--allow-private")
	request = box.held("good.wild.test")
	box.Supctl("approve", "good.wild.test").OK()
	request.Wait().WantCode(0).WantOutHas(" via ")
}

func TestEgressAsksAreBoundedAndEndWithTheSandbox(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--ask", "--ask-timeout", "1h", "--allow", "c.test")
	client, _ := box.converse(`
held = [socket.socket() for _ in range(int(sys.argv[1]))]
for i, s in enumerate(held):
    s.setblocking(False)
    s.connect_ex((f'h{i}.wild.test', 80))
input()
`, fmt.Sprint(egress.MaxAsks))
	testenv.Eventually(t, "the asks", func() bool { return len(box.Inspect().Sandbox.GetAsks()) == egress.MaxAsks })
	box.refuses("a.test", egressLimit, "http://a.test/")
	box.reaches("http://c.test/")
	box.Teardown()
	if r := client.Wait(); r.Code == 0 {
		t.Errorf("want the command cut short, but %s", r)
	}
}

func TestEgressAskAtATerminalRemembersAlwaysAndNever(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/curl")
	u := supctlOnTerminal(t, harness.Start(t).Caller, "run", "--ask", "--ask-timeout", "1h", "--", "sh", "-c",
		`for round in 1 2; do for host in a b; do curl -s http://$host.test/$round || echo "no $host $round"; done; done`)
	u.press("a" + u.expectPrompt("a.test:80") + "\r")
	u.press("v" + u.expectPrompt("b.test:80") + "\r")
	u.expect("no b 1")
	u.expect("a.test /2 via")
	u.expect("no b 2")
	u.wantEnd(0)
}
