package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// routeAskTen sends ten requests at once, and prints their statuses.
func routeAskTen(maxTokens int) string {
	return fmt.Sprintf(`for i in $(seq 10); do curl -sS -o /dev/null -w '%%{http_code}\n' -d '{"max_tokens":%d}' %s/v1/messages & done | sort | uniq -c | xargs`, maxTokens, routeURL)
}

// routeCrowdedModel answers once ten requests have come, or else after a while.
func routeCrowdedModel(t *testing.T, outputTokens int, patience time.Duration) routeUpstream {
	t.Helper()
	var arrived atomic.Int32
	all := make(chan struct{})
	return routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if arrived.Add(1) == 10 {
			close(all)
		}
		select {
		case <-all:
		case <-time.After(patience):
		case <-r.Context().Done():
		}
		_, _ = fmt.Fprintf(w, `{"usage":{"input_tokens":10,"output_tokens":%d}}`, outputTokens)
	}))
}

func TestParallelRequestsExceedABudgetByOneReplyAtMost(t *testing.T) {
	s, up := harness.Start(t), routeCrowdedModel(t, 64000, time.Second)
	box := routeCaller(s).Launch(up.flags("max-tokens=100000")...)
	box.Sh(routeAskTen(64000)).WantOut("2 200 8 402\n")
	if got := box.Counters().GetRoutes()[0]; got.GetOutputTokens() != 128000 {
		t.Errorf("the usage is %v", got)
	}
}

func TestRequestsThatFitABudgetRunSideBySide(t *testing.T) {
	s, up := harness.Start(t), routeCrowdedModel(t, 1000, time.Hour)
	routeCaller(s).Sh(routeAskTen(1000), up.flags("max-tokens=15000")...).WantOut("10 200\n")
}

func TestRequestsUnderWayWhenTheGatewayDiesStayCharged(t *testing.T) {
	s, up := harness.Start(t), routeCrowdedModel(t, 64000, time.Hour)
	box := routeCaller(s).Launch(up.flags("max-tokens=100000")...)
	asking := box.Background("exec", "--", "sh", "-c", routeAskTen(64000))
	testenv.Eventually(t, "two requests to be sent", func() bool {
		return box.Counters().GetRoutes()[0].GetTxBytes() >= 2*uint64(len(`{"max_tokens":64000}`)) && len(up.requests()) >= 2
	})
	routeKillGateway(t, s, box)
	asking.Wait()
	box.Sh(routeAskTen(64000)).WantOut("10 402\n")
	if got := box.Counters().GetRoutes()[0]; len(up.requests()) != 2 || got.GetEstimatedTokens() < 128000 || got.GetOutputTokens() != 0 {
		t.Errorf("after %d requests the usage is %v", len(up.requests()), got)
	}
}

func TestRouteCountsIterationsAndInteractionsAndEstimatesTheRest(t *testing.T) {
	const iterations = `"usage":{"input_tokens":23000,"output_tokens":1000,"iterations":[` +
		`{"type":"compaction","input_tokens":180000,"output_tokens":3500},{"type":"message","input_tokens":23000,"output_tokens":1000}]}`
	const totals = `"usage":{"total_input_tokens":11,"total_cached_tokens":5,"total_output_tokens":90,"total_thought_tokens":245,"total_tool_use_tokens":4,"total_tokens":350}`
	s := harness.Start(t)
	for _, c := range []struct{ path, reply, want string }{
		{"/v1/messages", "{" + iterations + "}", "203000 4500 0"},
		{"/v1/messages", "data: {\"message\":{\"usage\":{\"input_tokens\":23000,\"output_tokens\":1}}}\n\ndata: {" + iterations + "}\n\n", "203000 4500 0"},
		{"/v1beta/interactions", "{" + totals + "}", "15 335 0"},
		{"/v1beta/interactions", "data: {\"event_type\":\"step.stop\"," + totals + "}\n\ndata: {\"interaction\":{" + totals + "}}\n\n", "15 335 0"},
		{"/v1/chat/completions", `{"choices":[{"message":{"content":"` + strings.Repeat("word", 50) + `"}}]}`, "0 0 53"},
	} {
		up := routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			_, _ = io.WriteString(w, c.reply)
		}))
		box := routeCaller(s).Launch(up.flags()...)
		box.Sh(`curl -sS -d '{"model":"m"}' ` + routeURL + c.path).WantOut(c.reply)
		u := box.Counters().GetRoutes()[0]
		if got := fmt.Sprint(u.GetInputTokens(), u.GetOutputTokens(), u.GetEstimatedTokens()); got != c.want {
			t.Errorf("the input, output and estimated tokens of %s are %s, want %s", c.reply, got, c.want)
		}
	}
}
