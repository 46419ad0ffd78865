package daemon

import (
	"log/slog"

	systemd "github.com/coreos/go-systemd/v22/daemon"
)

// NotifySystemd returns an Options.Ready for a unit of Type=notify. Anywhere else it does nothing.
func NotifySystemd(log *slog.Logger) func() {
	return func() {
		if _, err := systemd.SdNotify(false, systemd.SdNotifyReady); err != nil {
			log.Warn("cannot tell systemd that the supervisor is ready", "error", err)
		}
	}
}
