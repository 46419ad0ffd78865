package world

import (
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/testenv"
)

const (
	linkName = "eth0"
	// linkMTU keeps the world's own link from being what a benchmark measures.
	linkMTU = 65520

	threadNetns = "/proc/thread-self/ns/net"
)

// internet holds the network namespace of the fixtures (ns) and that of the program
// (host).
type internet struct {
	ns, host *os.File
}

// checkNetworkIsNew fails if any link is up. In a new network namespace all links are
// down.
func checkNetworkIsNew() error {
	links, err := net.Interfaces()
	if err != nil {
		return err
	}
	for _, link := range links {
		if link.Flags&net.FlagUp != 0 {
			return fmt.Errorf("link %s is already up", link.Name)
		}
	}
	return nil
}

// newInternet makes the fixtures' network namespace, and connects it to the program's
// with a veth pair.
func newInternet() (*internet, error) {
	host, err := os.Open(threadNetns)
	if err != nil {
		return nil, err
	}
	in := &internet{host: host}
	err = in.onOtherThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("unshare: %w", err)
		}
		in.ns, err = os.Open(threadNetns)
		return err
	})
	if err != nil {
		return nil, err
	}

	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = linkName, linkMTU
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = linkName, netlink.NsFd(in.ns.Fd())
	if err := netlink.LinkAdd(veth); err != nil {
		return nil, fmt.Errorf("add the veth pair: %w", err)
	}
	if err := bringUp(Host, HostPrivate, HostV6); err != nil {
		return nil, err
	}
	if err := in.do(func() error { return bringUp(append(Servers(), Resolver, Spare)...) }); err != nil {
		return nil, err
	}
	return in, errors.Join(awaitCarrier(), in.do(awaitCarrier))
}

// bringUp brings up the links in the calling thread's network namespace, and adds the
// addresses to the veth.
func bringUp(addresses ...string) error {
	var link netlink.Link
	for _, name := range []string{"lo", linkName} {
		var err error
		if link, err = netlink.LinkByName(name); err == nil {
			err = netlink.LinkSetUp(link)
		}
		if err != nil {
			return fmt.Errorf("bring %s up: %w", name, err)
		}
	}
	for _, address := range addresses {
		addr := &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(address), Mask: net.CIDRMask(24, 32)}}
		if addr.IP.To4() == nil {
			// Duplicate detection would keep the address unusable for a second.
			addr.Mask, addr.Flags = net.CIDRMask(64, 128), unix.IFA_F_NODAD
		}
		if err := netlink.AddrAdd(link, addr); err != nil {
			return fmt.Errorf("add address %s: %w", address, err)
		}
	}
	return nil
}

// awaitCarrier waits until the veth has a carrier. The kernel notices in the
// background that the other end is up, and drops packets until then.
func awaitCarrier() error {
	for deadline := time.Now().Add(testenv.Patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		link, err := netlink.LinkByName(linkName)
		if err != nil || link.Attrs().OperState == netlink.OperUp {
			return err
		}
	}
	return fmt.Errorf("%s has no carrier", linkName)
}

// do calls f in the fixtures' network namespace. Sockets and processes that f makes
// stay there, but goroutines that f starts run in the host's namespace.
func (in *internet) do(f func() error) error {
	return in.onOtherThread(func() error {
		if err := setns(in.ns); err != nil {
			return err
		}
		return f()
	})
}

// onOtherThread calls f on a thread other than the main one, where f may change the
// network namespace. It restores the namespace afterwards.
func (in *internet) onOtherThread(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// /proc/self shows the main thread's namespace to the whole
			// program. Occupying that thread sends the retry to another.
			defer runtime.UnlockOSThread()
			result <- in.onOtherThread(f)
			return
		}
		err := f()
		// The thread is reused, because its exit would kill any child that it once
		// started with Pdeathsig.
		back := setns(in.host)
		if back == nil {
			runtime.UnlockOSThread()
		}
		result <- errors.Join(err, back)
	}()
	return <-result
}

func setns(ns *os.File) error {
	return os.NewSyscallError("setns", unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET))
}
