package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/net/websocket"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/testenv"
)

const (
	routeReplyTokens = model.InputTokens + model.OutputTokens
	routeAskModel    = `curl -sSN -d '{"stream":true}' ` + routeURL + "/v1/messages"
)

func routeWantTokens(t *testing.T, counters *cordonv1.Counters, replies uint64) {
	t.Helper()
	routes := counters.GetRoutes()
	if len(routes) != 1 || routes[0].GetInputTokens() != replies*model.InputTokens || routes[0].GetOutputTokens() != replies*model.OutputTokens ||
		routes[0].GetEstimatedTokens() != 0 || routes[0].GetRxBytes() == 0 {
		t.Errorf("after %d replies the usage is %v", replies, routes)
	}
}

func TestRouteCountsEachVendorsTokensStreamedOrNot(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, model.New(routeSecret))
	for header, calls := range map[string][]string{
		"x-api-key": {`{} /v1/messages`, `{"stream":true} /v1/messages`},
		"authorization": {
			`{} /v1/chat/completions`, `{"stream":true,"stream_options":{"include_usage":true}} /v1/chat/completions`,
			`{} /v1/responses`, `{"stream":true} /v1/responses`,
		},
		"x-goog-api-key": {`{} /v1beta/models/m:generateContent`, `{} /v1beta/models/m:streamGenerateContent?alt=sse`},
	} {
		script := ""
		for _, call := range calls {
			body, path, _ := strings.Cut(call, " ")
			script += fmt.Sprintf("curl -fsS -d '%s' '%s'\n", body, routeURL+path)
		}
		file := filepath.Join(s.TempDir(), "report.json")
		routeCaller(s).Sh(script, append(up.flags("header="+header, "max-tokens=100000"), "--report", file)...).OK()
		routeWantTokens(t, harness.ReadReport(t, file).Counters, uint64(len(calls)))
	}
}

func TestSpentBudgetRefusesRequestsAndOutlivesTheGateway(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, model.New(routeSecret))
	box := routeCaller(s).Launch(up.flags("max-tokens=150")...)
	box.Sh(routeAskModel).WantOutHas("message_stop")
	if e := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_ROUTE_USED, up.host); e.GetRoute() != "api" || e.GetRouteTokens() != routeReplyTokens {
		t.Errorf("the event is %v", e)
	}
	routeKillGateway(t, s, box)
	box.Sh(routeAskModel).WantOutHas("message_stop")
	box.Sh(routeAskModel+" -i").WantOutHas("402 Payment Required", "X-Should-Retry: false", "budget_exceeded").
		WantErr("route api: the budget of 150 tokens is spent (200 used)")
	if len(up.requests()) != 2 {
		t.Errorf("the upstream got %v", up.requests())
	}
	box.Supctl("counters").WantOutHas("TOKENS-IN", "140")
	box.Teardown()
	routeWantTokens(t, box.Counters(), 2)
}

// routeStallingModel stops each stream after its first word, and tells when the client has gone.
func routeStallingModel(t *testing.T) (up routeUpstream, gone <-chan struct{}) {
	t.Helper()
	server, cancelled := model.New(routeSecret), make(chan struct{}, 1)
	server.Answer = func(string) model.Reply { return model.Reply{Text: strings.Repeat("long", 100) + " word"} }
	server.Midway = func(r *http.Request) {
		<-r.Context().Done()
		cancelled <- struct{}{}
	}
	return routeServe(t, server), cancelled
}

func TestStreamIsUnbufferedAndCuttingItOffCancelsItAndIsCharged(t *testing.T) {
	s := harness.Start(t)
	for _, cut := range []func(harness.Sandbox){
		func(box harness.Sandbox) { box.Sh("pkill curl").OK() },
		func(box harness.Sandbox) { routeKillGateway(t, s, box) },
	} {
		up, gone := routeStallingModel(t)
		box := routeCaller(s).Launch(up.flags("max-tokens=150")...)
		curl := box.Background("exec", "--", "sh", "-c", routeAskModel)
		curl.AwaitOut(strings.Repeat("long", 100))
		cut(box)
		curl.Wait().WantFailure()
		select {
		case <-gone:
		case <-harness.Context(t).Done():
			t.Fatal("the upstream's request was not cancelled")
		}
		box.Sh(routeAskModel).WantOutHas("budget_exceeded")
		if got := box.Counters().GetRoutes()[0]; got.GetEstimatedTokens() < 90 || got.GetEstimatedTokens() > 110 {
			t.Errorf("400 bytes of text were charged as %v", got)
		}
	}
}

func TestWebSocketWorksThroughARoute(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/python3")
	s := harness.Start(t)
	up := routeServe(t, websocket.Handler(func(ws *websocket.Conn) {
		var text string
		if websocket.Message.Receive(ws, &text) == nil {
			_ = websocket.Message.Send(ws, "you said "+text)
		}
	}))
	const client = `
import socket
s = socket.create_connection(("127.0.0.1", 8787)).makefile("rwb")
s.write(b"GET /api/live HTTP/1.1\r\nHost: x\r\nOrigin: http://x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n")
s.flush()
print(s.readline().decode().strip())
while s.readline().strip(): pass
s.write(b"\x81\x82\0\0\0\0hi")
s.flush()
print(s.read(s.read(2)[1]).decode())`
	routeCaller(s).Launch(up.flags()...).Exec("/usr/bin/python3", "-c", client).WantOut("HTTP/1.1 101 Switching Protocols\nyou said hi\n")
	up.wantLast("Authorization", "Bearer "+routeSecret)
}
