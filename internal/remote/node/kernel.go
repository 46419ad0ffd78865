package node

import (
	"errors"
	"net/http"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/web"
)

func savesMemory(spec *cordonv1.Spec) bool {
	return spec.GetIsolation() == cordonv1.IsolationMode_ISOLATION_MODE_GVISOR
}

func setIsolation(spec *cordonv1.Spec, kernel keys.Isolation) {
	switch kernel {
	case keys.Native:
		spec.Isolation = cordonv1.IsolationMode_ISOLATION_MODE_NATIVE
	case keys.GVisor:
		spec.Isolation = cordonv1.IsolationMode_ISOLATION_MODE_GVISOR
	}
}

// ExplainMemory gives an error about a sandbox's memory the SDK's way to go on with the files alone, in place of the supervisor's.
func ExplainMemory(err error, filesOnly string) error {
	failure, ok := errors.AsType[*client.Error](err)
	if !ok || !errors.Is(err, client.ErrMemoryUnusable) {
		return err
	}
	message := failure.Message
	for _, advice := range failure.Advice {
		message = strings.Replace(message, advice.GetText(), filesOnly, 1)
	}
	// The SDK would take 409 for a sandbox that is paused already.
	return web.Errorf(http.StatusUnprocessableEntity, "%s", message)
}
