package egress

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/netns"
)

func isSSH(r route.Route) bool { return r.Git != nil && r.Git.SSH != nil }

// listenForGit opens the listener for git's ssh connections, if routes need it and it is not
// open. The caller holds n.changeMu.
func (n *Network) listenForGit(routes []route.Route) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !slices.ContainsFunc(routes, isSSH) || n.closed || n.listeners.Socket(gatewaymsg.ServeGitSSH) != nil {
		return nil
	}
	at := netip.AddrPortFrom(netip.MustParseAddr(gitremote.SSHHost), gitremote.SSHPort)
	if err := n.listeners.Open(n.sandbox, gatewaymsg.ServeGitSSH, netns.LoopbackTCP(at)); err != nil {
		return fmt.Errorf("listen for git's ssh connections: %w", err)
	}
	if all := n.listeners.All(); n.gateway != nil {
		n.gateway.RequireInspection()
		n.sendListeners(n.gateway, all[len(all)-1:])
	}
	return n.listeners.Save(n.cfg.Bucket)
}

// dialAgent connects the gateway to the ssh agent of one of the sandbox's git remotes.
func (n *Network) dialAgent(session *gatewayproc.Session, r gatewaymsg.Request) error {
	n.mu.Lock()
	routes := n.cfg.Routes
	n.mu.Unlock()
	i := slices.IndexFunc(routes, func(s route.Route) bool { return s.Name == r.Secret && isSSH(s) && s.Git.SSH.AgentSocket != "" })
	if i < 0 {
		return errors.New("no such ssh agent")
	}
	return session.ReplyLater(func(ctx context.Context) (gatewaymsg.Reply, []*os.File) {
		socket, err := n.cfg.DialAsOwner(ctx, routes[i].Git.SSH.AgentSocket)
		if err != nil {
			return gatewaymsg.Reply{ID: r.ID, Problem: err.Error()}, nil
		}
		return gatewaymsg.Reply{ID: r.ID, OK: true}, []*os.File{socket}
	})
}
