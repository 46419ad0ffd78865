package guest

import (
	"os"
	"strconv"
	"strings"
	"syscall"

	"github.com/cordon/cordon/internal/process/osthread"
	"golang.org/x/sys/unix"
)

// A checkpoint has the sockets of gVisor's first network namespace alone, and a restore sets that one's links and
// addresses up anew. Whatever else a workload has configured is lost, and a connection there can make the restore hang.

// networkParts counts the links and the addresses of the calling thread's network namespace.
func networkParts() (links, addresses int) {
	count := func(request int, answer uint16) (n int) {
		dump, _ := syscall.NetlinkRIB(request, unix.AF_UNSPEC) // One that cannot be listed counts as empty.
		messages, _ := syscall.ParseNetlinkMessage(dump)
		for _, m := range messages {
			if m.Header.Type == answer {
				n++
			}
		}
		return n
	}
	return count(unix.RTM_GETLINK, unix.RTM_NEWLINK), count(unix.RTM_GETADDR, unix.RTM_NEWADDR)
}

// hasOwnNetwork reports whether the workload has added to the sandbox's network, or has a process in another that it has set up.
func (g *guest) hasOwnNetwork() bool {
	if links, addresses := networkParts(); links > g.links || addresses > g.addresses {
		return true
	}
	own, _ := os.Readlink("/proc/self/ns/net")
	seen := map[string]bool{own: true}
	for _, pid := range processes() {
		link := "/proc/" + strconv.Itoa(pid) + "/ns/net"
		if name, err := os.Readlink(link); err == nil && !seen[name] {
			// A restore brings up the loopback of each, which is no sign of its use.
			_, wasEmpty := g.emptyNetworks.Load(name)
			links, addresses := partsOf(link)
			if seen[name] = true; links > 1 || addresses > 0 && (!wasEmpty || hasCarriedPackets(pid)) {
				return true
			}
		}
	}
	g.emptyNetworks.Clear()
	for name := range seen {
		g.emptyNetworks.Store(name, nil)
	}
	return false
}

// hasCarriedPackets reports whether the loopback of a process's network namespace has.
func hasCarriedPackets(pid int) bool {
	_, counts, _ := strings.Cut(procFile(pid, "net/dev"), "lo:")
	return strings.ContainsAny(counts, "123456789")
}

// partsOf is networkParts for another namespace, from a thread that ends afterwards.
func partsOf(namespace string) (links, addresses int) {
	_ = osthread.Do(func() error {
		fd, err := unix.Open(namespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return err // The process has gone.
		}
		defer unix.Close(fd)
		if err = unix.Setns(fd, unix.CLONE_NEWNET); err == nil {
			links, addresses = networkParts()
		}
		return err
	})
	return links, addresses
}
