package netns

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/test/testenv"
)

// ok(t, err) and get(f())(t) end the test on an error.
func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func get[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		ok(t, err)
		return v
	}
}

func closeLater[T io.Closer](t *testing.T, c T) T {
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func newPair(t *testing.T) (sandbox, outer *Namespace) {
	t.Helper()
	testenv.RequireRoot(t)
	return closeLater(t, get(New())(t)), closeLater(t, get(NewOuter())(t))
}

func newLink(t *testing.T) *Link {
	t.Helper()
	sandbox, outer := newPair(t)
	return get(Connect(sandbox, outer, policy.DefaultStandIns()))(t)
}

func dial(n *Namespace, network, address string) (conn net.Conn, err error) {
	err = n.Do(func() error {
		conn, err = net.DialTimeout(network, address, testenv.Patience)
		return err
	})
	if err != nil {
		return nil, err
	}
	return conn, conn.SetDeadline(time.Now().Add(testenv.Patience))
}

// wantAnswer checks that one datagram crosses the link and one answer comes
// back. Nothing is sent twice, so a link that is not ready fails.
func wantAnswer(t *testing.T, l *Link, host string) {
	t.Helper()
	conn := closeLater(t, get(dial(l.sandbox, "udp", net.JoinHostPort(host, "9")))(t))
	get(conn.Write([]byte("x")))(t)
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNREFUSED) {
		t.Fatalf("a datagram to a closed port of %s gave %v", host, err)
	}
}

func TestWithNoNetworkGlibcStillResolvesLocalhost(t *testing.T) {
	getent := testenv.RequireTool(t, "getent") // its ahostsv4 sets AI_ADDRCONFIG
	sandbox, _ := newPair(t)
	ok(t, sandbox.SetUpLoopback())
	var out []byte
	err := sandbox.Do(func() (err error) {
		out, err = exec.CommandContext(t.Context(), getent, "ahostsv4", "localhost").Output()
		return err
	})
	if err != nil || !strings.HasPrefix(string(out), "127.0.0.1") {
		t.Errorf("getent printed %q (%v)", out, err)
	}
	if _, err := dial(sandbox, "tcp", "192.0.2.1:80"); !errors.Is(err, unix.ENETUNREACH) {
		t.Errorf("dialling out gave %v, want ENETUNREACH", err)
	}
}

func TestTheLinkCarriesItsFirstPacketAndNothingUnasked(t *testing.T) {
	for range 25 { // readiness is a race with the kernel's work queues
		l := newLink(t)
		wantAnswer(t, l, "192.0.2.1")
		ok(t, l.sandbox.configure(func(h *netlink.Handle) error {
			eth0, err := h.LinkByName("eth0")
			if err != nil {
				return err
			}
			if s := eth0.Attrs().Statistics; s.TxPackets != 1 || s.RxPackets != 1 {
				t.Errorf("eth0 sent %d packets and received %d, want one each", s.TxPackets, s.RxPackets)
			}
			addrs, err := h.AddrList(eth0, netlink.FAMILY_ALL)
			if len(addrs) != 1 || addrs[0].IPNet.String() != "198.18.0.2/30" {
				t.Errorf("eth0 has addresses %v", addrs)
			}
			return err
		}))
		ok(t, l.EnableIPv6())
		wantAnswer(t, l, "2001:db8::1")
	}
}

func TestTheLinkUsesTheGivenRange(t *testing.T) {
	sandbox, outer := newPair(t)
	l := get(Connect(sandbox, outer, netip.MustParsePrefix("203.0.113.0/24")))(t)
	wantAnswer(t, l, "203.0.113.4")
	conn := closeLater(t, get(dial(sandbox, "udp", "203.0.113.4:9"))(t))
	if from := conn.LocalAddr().String(); !strings.HasPrefix(from, "203.0.113.2:") {
		t.Errorf("the sandbox sends from %s", from)
	}
}

func TestTheLinkWorksUnderSysctlsThatAHostMayPassOn(t *testing.T) {
	for _, setting := range []string{"rp_filter=1", "rp_filter=2", "forwarding=1", "arp_ignore=8"} {
		t.Run(setting, func(t *testing.T) {
			name, value, _ := strings.Cut(setting, "=")
			sandbox, outer := newPair(t)
			for _, n := range []*Namespace{sandbox, outer} {
				ok(t, n.Do(func() error {
					return errors.Join(writeSysctl("ipv4/conf/all/"+name, value), writeSysctl("ipv4/conf/default/"+name, value))
				}))
			}
			wantAnswer(t, get(Connect(sandbox, outer, policy.DefaultStandIns()))(t), "192.0.2.1")
		})
	}
}

func TestIPv6ComesOnlyWhenAskedFor(t *testing.T) {
	l := newLink(t)
	if _, err := dial(l.sandbox, "udp", "[2001:db8::1]:9"); !errors.Is(err, unix.ENETUNREACH) {
		t.Errorf("dialling before EnableIPv6 gave %v, want ENETUNREACH", err)
	}
	for range 2 {
		ok(t, l.EnableIPv6())
		wantAnswer(t, l, "2001:db8::1")
		wantAnswer(t, l, "192.0.2.1")
	}
}

func TestDisabledIPv6IsNamedAndLeavesIPv4Working(t *testing.T) {
	sandbox, outer := newPair(t)
	disable := func(value string) {
		ok(t, sandbox.Do(func() error { return writeSysctl("ipv6/conf/all/disable_ipv6", value) }))
	}
	disable("1")
	l := get(Connect(sandbox, outer, policy.DefaultStandIns()))(t)
	if err := l.EnableIPv6(); !errors.Is(err, ErrNoIPv6) {
		t.Errorf("got %v, want ErrNoIPv6", err)
	}
	wantAnswer(t, l, "192.0.2.1")

	disable("0")
	ok(t, l.EnableIPv6())
	wantAnswer(t, l, "2001:db8::1")
}

func TestFromFileTakesOnlyAnotherNetworkNamespace(t *testing.T) {
	sandbox, _ := newPair(t)
	for _, path := range []string{"/proc/self/ns/net", "/proc/self/ns/uts", os.DevNull} {
		if _, err := FromFile(closeLater(t, get(os.Open(path))(t))); err == nil {
			t.Errorf("%s was accepted", path)
		}
	}
	file := get(sandbox.Dup())(t)
	if same := closeLater(t, get(FromFile(file))(t)); get(same.Cookie())(t) != get(sandbox.Cookie())(t) {
		t.Error("two descriptors of one namespace have different cookies")
	}
}

func TestAClosedNamespaceRunsNothing(t *testing.T) {
	sandbox, _ := newPair(t)
	ok(t, sandbox.Close())
	if err := sandbox.Do(func() error { return nil }); err == nil {
		t.Error("the function ran, outside the namespace")
	}
}

// describeHost returns what set-up would change, were it run in the wrong place.
func describeHost(t *testing.T) string {
	var b strings.Builder
	for _, link := range get(netlink.LinkList())(t) {
		fmt.Fprintln(&b, link.Attrs().Name, link.Attrs().Flags)
	}
	for _, addr := range get(netlink.AddrList(nil, netlink.FAMILY_ALL))(t) {
		fmt.Fprintln(&b, addr.IPNet)
	}
	fmt.Fprintln(&b, get(netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE))(t))
	for _, name := range []string{"ipv4/icmp_ratemask", "ipv6/icmp/ratemask"} {
		b.Write(get(os.ReadFile("/proc/sys/net/" + name))(t))
	}
	return b.String()
}

func TestTheHostIsUntouchedAndNothingLeaks(t *testing.T) {
	testenv.RequireRoot(t)
	descriptors := func() int { return len(get(os.ReadDir("/proc/self/fd"))(t)) }
	host := describeHost(t)
	before := descriptors()

	l := newLink(t)
	ok(t, l.EnableIPv6())
	if now := describeHost(t); now != host {
		t.Errorf("the host changed from\n%s\nto\n%s", host, now)
	}
	if held := descriptors() - before; held != 2 {
		t.Errorf("a link holds %d descriptors, want 2", held)
	}

	// The veth goes only when nothing at all refers to the outer namespace.
	ok(t, l.outer.Close())
	testenv.Eventually(t, "the outer namespace to be destroyed", func() bool {
		err := l.sandbox.configure(func(h *netlink.Handle) error {
			_, err := h.LinkByName("eth0")
			return err
		})
		return errors.As(err, &netlink.LinkNotFoundError{})
	})
	own := get(os.Readlink("/proc/self/ns/net"))(t)
	testenv.Eventually(t, "every thread to be in the host's namespace", func() bool {
		for _, path := range get(filepath.Glob("/proc/self/task/*/ns/net"))(t) {
			if ns, err := os.Readlink(path); err == nil && ns != own {
				return false
			}
		}
		return true
	})
}
