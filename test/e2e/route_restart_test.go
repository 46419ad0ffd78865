package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/testenv"
)

func TestRoutesKeepTheirSecretsAndUsageAcrossSupervisorsWithNothingOnDisk(t *testing.T) {
	s, server, resume := harness.Start(t), model.New(routeSecret), make(chan struct{})
	server.Midway = func(*http.Request) { <-resume }
	up := routeServe(t, server)
	config, _ := routeOperatorConfig(t, up.host, fmt.Sprintf("users: [%d]", harness.Alice.UID))
	s.Reload(config)
	box := s.Env("KEY=outdated").Launch(append(up.flags("max-tokens=250"), "--route", "name=team,operator=team")...)
	routeCaller(s).Supctl("rotate", box.ID, "api", "--env", "KEY").OK()

	// One stream spans the supervisor's death, and another request is made with none running.
	box.Sh("(" + routeAskModel + " >first; " + routeAskModel + " >second) >/dev/null 2>&1 &").OK()
	testenv.Eventually(t, "the first request", func() bool { return len(up.requests()) == 1 })
	s.Kill()
	close(resume)
	testenv.Eventually(t, "the second request", func() bool { return server.Generated() == 2 })
	s.As(harness.Root).Host("grep", "-rlE", routeSecret+"|outdated", s.StateDir).WantCode(1)
	s.Restart()
	box.Sh("until grep -q message_stop second; do sleep 0.01; done; grep -c '^event: message_stop' first").WantOut("1\n")

	routeKillGateway(t, s, box)
	box.Sh(routeAskModel).WantOutHas("message_stop")
	box.Sh(routeAskModel).WantOutHas("budget of 250 tokens is spent (300 used)")
	box.Sh(`curl -sS -d '{}' $CORDON_BROKER_URL/team/v1/messages`).WantOutHas(model.Greeting)
	if slices.ContainsFunc(box.Events(), func(e *cordonv1.Event) bool {
		return e.GetRoute() == "team" && e.GetType() == cordonv1.EventType_EVENT_TYPE_ROUTE_CHANGED
	}) {
		t.Error("the restart passed for a change of the operator's route")
	}
}
