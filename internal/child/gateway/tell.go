package gateway

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway/control"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	// maxTelling bounds the refusals that are being told. Further ones are not.
	maxTelling = 16
	// tellMilliseconds is the longest that telling delays a refusal.
	tellMilliseconds = 1000
)

// tell has the process that owns a socket told of a refusal, if the spec asks for that. Call
// it before the refusal is sent: afterwards the process may be gone.
func (g *gateway) tell(to initmsg.Socket, o gatewaymsg.Occurrence) {
	if !g.config.Explain || to.LocalPort == 0 || g.config.Quiet.Has(o.Target) {
		return
	}
	defer g.telling.Add(-1)
	if g.telling.Add(1) > maxTelling {
		return
	}
	a, _ := g.supervisor.Try(gatewaymsg.Request{Op: gatewaymsg.OpTell, Socket: to, Reports: control.Alone(o)}, time.Time{})
	defer ipc.CloseAll(a.Files)
	if len(a.Files) == 1 {
		done := []unix.PollFd{{Fd: int32(a.Files[0].Fd())}} //nolint:gosec // A descriptor is a C int.
		for _, err := unix.Poll(done, tellMilliseconds); errors.Is(err, unix.EINTR); {
			_, err = unix.Poll(done, tellMilliseconds)
		}
	}
}

// tell is gateway.tell for the flow's client.
func (f *flow) tell(o gatewaymsg.Occurrence) {
	f.g.tell(initmsg.Socket{LocalPort: f.clientPort, RemotePort: f.target.Port}, o)
}
