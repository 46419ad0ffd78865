package specflag

import (
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func TestLaterRouteFlagCanTurnRewritingOff(t *testing.T) {
	spec := &cordonv1.Spec{}
	for _, step := range []struct {
		flag string
		want bool
	}{{"name=a,rewrite-urls=true", true}, {"name=a,max-tokens=1", true}, {"name=a,rewrite_urls=false", false}} {
		if err := applyRoute(spec, step.flag); err != nil || spec.Routes[0].GetRewriteUrls() != step.want {
			t.Errorf("after %s: %v, %v", step.flag, spec, err)
		}
	}
}
