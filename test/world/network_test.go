package world

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/testenv"
)

// side is what one namespace is connected to.
type side struct {
	links  []netlink.Link
	routes []netlink.Route
	// neighbour is the id by which this namespace knows the world's other one.
	neighbour int
}

func (s *side) read(other *os.File) error {
	var linksErr, routesErr, idErr error
	s.links, linksErr = netlink.LinkList()
	everyTable := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
	s.routes, routesErr = netlink.RouteListFiltered(netlink.FAMILY_ALL, everyTable, netlink.RT_FILTER_TABLE)
	s.neighbour, idErr = netlink.GetNetNsIdByFd(int(other.Fd()))
	return errors.Join(linksErr, routesErr, idErr)
}

func bothSides(t *testing.T) map[string]side {
	in := Get(t).internet
	var host, internet side
	check(t, host.read(in.ns))
	check(t, in.do(func() error { return internet.read(in.host) }))
	return map[string]side{"host": host, "internet": internet}
}

func TestTheOnlyLinkJoinsHostAndInternet(t *testing.T) {
	for name, s := range bothSides(t) {
		var up []string
		for _, link := range s.links {
			// Tunnel modules put an idle device into every namespace.
			if a := link.Attrs(); a.Flags&net.FlagUp != 0 {
				up = append(up, fmt.Sprint(a.Name, " ", link.Type(), " ", a.MTU, " ", a.NetNsID))
			}
		}
		want := fmt.Sprintf("lo device 65536 -1, eth0 veth %d %d", linkMTU, s.neighbour)
		equal(t, name+": name, type, MTU and peer namespace", strings.Join(up, ", "), want)
	}
}

func TestNoRouteLeadsOutOfTheWorld(t *testing.T) {
	var onLink []*net.IPNet
	for _, cidr := range []string{"192.0.2.0/24", "10.77.0.0/24", "2001:db8::/64", "127.0.0.0/8", "::1/128", "fe80::/64", "ff00::/8"} {
		onLink = append(onLink, must(netlink.ParseIPNet(cidr))(t))
	}
	for name, s := range bothSides(t) {
		if len(s.routes) == 0 {
			t.Errorf("%s: no route was listed", name)
		}
		for _, route := range s.routes {
			covers := func(n *net.IPNet) bool {
				least, _ := n.Mask.Size()
				ones, _ := route.Dst.Mask.Size()
				return n.Contains(route.Dst.IP) && ones >= least
			}
			if route.Gw != nil || route.Dst == nil || !slices.ContainsFunc(onLink, covers) {
				t.Errorf("%s has the route %v", name, route)
			}
		}
	}
}

func TestOwnFixtureLivesInTheInternetAndCanReset(t *testing.T) {
	w := Get(t)
	l := must(w.Listen("tcp", Spare+":443"))(t)
	t.Cleanup(func() { check(t, l.Close()) })
	client := dial(t, "tcp", Spare, "443")
	server := must(l.Accept())(t)
	equal(t, "client's address", withoutPort(server.RemoteAddr().String()), Host)

	tcp, ok := server.(*net.TCPConn)
	if !ok {
		t.Fatalf("accepted a %T", server)
	}
	check(t, errors.Join(tcp.SetLinger(0), tcp.Close()))
	if _, err := io.ReadAll(client); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %v, want a reset", err)
	}
}

func TestInternetDialsTheHostByAddressOnly(t *testing.T) {
	w := Get(t)
	l := must(new(net.ListenConfig).Listen(t.Context(), "tcp", HostPrivate+":0"))(t)
	t.Cleanup(func() { check(t, l.Close()) })
	conn := must(w.Dial(bounded(t), "tcp", l.Addr().String()))(t)
	equal(t, "source", withoutPort(conn.LocalAddr().String()), ServerPrivate)
	check(t, conn.Close())

	if _, err := w.Dial(bounded(t), "tcp", "a.test:80"); err == nil {
		t.Error("a name was accepted")
	}
}

func TestCommandsRunInTheInternetAndEveryThreadComesBack(t *testing.T) {
	w := Get(t)
	readlink := testenv.RequireTool(t, "readlink")
	nameOf := func(ns *os.File) string { return must(os.Readlink(fmt.Sprint("/proc/self/fd/", ns.Fd())))(t) }
	host, internet := nameOf(w.internet.host), nameOf(w.internet.ns)

	var wg sync.WaitGroup
	for range 8 {
		var out strings.Builder
		cmd := exec.CommandContext(bounded(t), readlink, "/proc/self/ns/net")
		cmd.Stdout = &out
		wg.Go(func() {
			equal(t, "error", w.Run(cmd), nil)
			equal(t, "command's namespace", out.String(), internet+"\n")
		})
	}
	wg.Wait()
	for _, thread := range must(os.ReadDir("/proc/self/task"))(t) {
		equal(t, "thread's namespace", must(os.Readlink("/proc/self/task/"+thread.Name()+"/ns/net"))(t), host)
	}
}
