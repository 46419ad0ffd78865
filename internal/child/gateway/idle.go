package gateway

import (
	"time"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
)

// idleChecks is how many checks in a row must find the gateway unused.
const idleChecks = 4

// leaveWhenIdle has the supervisor end a gateway that has gone unused, to free its memory.
func (g *gateway) leaveWhenIdle() {
	// The count begins with the traffic that the gateway was started for, however long its listeners take to come.
	quiet, begun := 0, false
	for {
		time.Sleep(g.config.IdleTimeout / idleChecks)
		g.gate.WhileShut(func(used bool) {
			begun = begun || used
			if quiet++; !begun || used || g.isNeeded() {
				quiet = 0
			} else if quiet >= idleChecks {
				g.reports.Flush()
				// This returns only if there is no supervisor to start the next gateway.
				g.supervisor.Try(gatewaymsg.Request{Op: gatewaymsg.OpIdle}, time.Time{})
			}
		})
	}
}

// isNeeded reports whether the gateway's end would lose something. With routes or secrets
// it may: only the gateway knows the earlier tokens that it must keep out of replies.
func (g *gateway) isNeeded() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.routes)+len(g.flows) > 0 || g.connections.Load()+g.brokerConnections.Load()+g.lookups.Load() > 0
}
