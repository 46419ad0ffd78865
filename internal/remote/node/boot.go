package node

import (
	"context"
	"errors"
	"maps"
	"net/http"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/remote/template/guest"
	"github.com/cordon/cordon/internal/remote/web"
)

// startedMarker says that the template's start command has run. It is in memory, so it lasts as long as the
// sandbox's processes do, and goes with them into a snapshot or a fork that has them.
const startedMarker = "/dev/shm/.template-started"

// boot follows each launch, fork and start from disk. Unless the sandbox's processes have come along,
// it runs the template's start command, and waits until the sandbox is ready.
func boot(ctx context.Context, sandbox *Sandbox) error {
	if start := sandbox.Record.Start; start == nil || start.Start == "" && start.Ready == "" {
		return nil
	}
	if _, err := sandbox.Box.Lstat(ctx, startedMarker); !errors.Is(err, client.ErrPathNotFound) {
		return err
	}
	// The sandbox's own variables win over those of the template's build.
	startup := *sandbox.Record.Start
	startup.Env = maps.Clone(startup.Env)
	for name := range sandbox.Info.GetSpec().GetEnv() {
		delete(startup.Env, name)
	}
	if err := startup.Run(ctx, sandbox.Box); errors.Is(err, guest.ErrNotReady) {
		return web.Errorf(http.StatusUnprocessableEntity, "%v", err)
	} else if err != nil {
		return err
	}
	return sandbox.Box.Mkdir(ctx, startedMarker)
}
