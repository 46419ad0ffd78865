package egress

import (
	"slices"

	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/egress/listeners"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
)

// logsSYNs reports whether the gateway answers each connect only after it has dialled. That takes
// CAP_NET_RAW, and a log that the network has had from its start: a gateway of an earlier release could not read one.
func (p *resources) logsSYNs() bool {
	return p.outer != nil && p.listeners.Socket(gatewaymsg.ServeSYN) != nil && netns.CanOpenRaw()
}

// openSYNLog adds the log of a namespace's SYNs to the listeners.
func (p *resources) openSYNLog(ns *netns.Namespace, service gatewaymsg.Service) error {
	log, err := nft.OpenSYNLog(ns)
	if err != nil {
		return err
	}
	defer log.Close()
	return p.listeners.Add(service, log)
}

// logLoopbackSYNs has the SYNs for the loopback listeners logged, and no others. The caller holds n.mu.
func (n *Network) logLoopbackSYNs() error {
	if n.listeners == nil {
		return nil
	}
	var ports []uint16
	if n.logsSYNs() {
		ports = n.listeners.Ports()
	}
	hasLog := n.listeners.Socket(gatewaymsg.ServeLoopbackSYN) != nil
	if !hasLog && len(ports) == 0 || n.loggedPorts != nil && slices.Equal(*n.loggedPorts, ports) {
		return nil
	}
	if !hasLog {
		if err := n.openSYNLog(n.sandbox, gatewaymsg.ServeLoopbackSYN); err != nil {
			return err
		}
		n.store.Check(n.listeners.Save(n.store.Bucket()))
		if all := n.listeners.All(); n.gateway != nil {
			n.sendListeners(n.gateway, all[len(all)-1:])
		}
	}
	err := nft.LogLoopbackSYNs(n.sandbox, ports, netns.RawMark)
	if n.loggedPorts = nil; err == nil {
		n.loggedPorts = &ports
	}
	return err
}

// sendSYNLog sends a gateway a log, with the raw sockets that answer it. The supervisor keeps no copy of those.
func (n *Network) sendSYNLog(g *gatewayproc.Gateway, l listeners.Listener) {
	if !n.logsSYNs() {
		return
	}
	ns := n.outer
	if l.Service == gatewaymsg.ServeLoopbackSYN {
		ns = n.sandbox
	}
	raw, err := ns.OpenRaw()
	if err != nil {
		g.Kill(err)
		return
	}
	g.SendListener(l.Listener, l.File, raw...)
}
