//go:build upgrade

package upgrade

import (
	"os"
	"syscall"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
)

func TestABudgetGoesOnFromTheReleasesGatewayToThisOne(t *testing.T) {
	const key, ask = "a-key-kept-outside", "curl -sS -d {} $CORDON_BROKER_URL/api/v1/messages"
	s, released := startRelease(t)
	t.Cleanup(s.World.Handle("budget.wild.test", model.New(key)))
	id := released.Env("KEY="+key).Launch("--max-send", "2KiB",
		"--route", "name=api,url=https://budget.wild.test,env=KEY,max-tokens=250,ca="+s.World.CAFile).ID
	released.Sandbox(id).Sh(ask).WantOutHas(model.Greeting)

	s.End(syscall.SIGTERM)
	s.Upgrade()
	box := s.Sandbox(id)
	box.Sh(ask).WantOutHas(model.Greeting)

	gateway, err := os.FindProcess(s.Helper(box, "gateway"))
	harness.Check(t, err)
	harness.Check(t, gateway.Kill())
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_GATEWAY_DIED, "")
	box.Sh("head -c 3000 /dev/zero | curl -sS --data-binary @- $CORDON_BROKER_URL/api/").WantOutHas("quota_exceeded")
	box.Sh(ask).WantOutHas(model.Greeting)
	box.Sh(ask).WantOutHas("budget of 250 tokens is spent (300 used)")
}
