package detach

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// infoTimeout is how long a holder has to describe itself.
const infoTimeout = 2 * time.Second

// socketPrefix begins the names of the user's holders. They are abstract sockets, which belong
// to the network namespace. No mount can show one to a sandbox, which could otherwise attach to
// its own terminal and answer the menu. Nor does one vanish with /run/user at a logout.
func socketPrefix() string { return fmt.Sprintf("@cordon/terminal/%d/", os.Geteuid()) }

// isOwn reports whether the peer of conn is the same user, with the same view of the files. An
// abstract socket has no permissions, and other sandboxes share the host's network.
func isOwn(conn net.Conn) bool {
	raw, err := conn.(*net.UnixConn).SyscallConn()
	var peer *unix.Ucred
	if err != nil || raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }) != nil {
		return false
	}
	own := firstMount("self")
	return err == nil && int(peer.Uid) == os.Geteuid() && own != "" && firstMount(fmt.Sprint(peer.Pid)) == own
}

// firstMount returns the id of a process's first mount, which no other mount namespace has.
// The namespace's own link could not be read across a newgrp.
func firstMount(process string) string {
	file, err := os.Open("/proc/" + process + "/mountinfo")
	if err != nil {
		return ""
	}
	defer file.Close()
	id, _ := bufio.NewReader(file).ReadString(' ')
	return id
}

// A Run is one of the user's runs that a terminal can attach to.
type Run struct {
	Info
	socket string
}

// Runs returns the user's runs whose commands have started, newest first.
func Runs(ctx context.Context) (runs []Run) {
	table, _ := os.ReadFile("/proc/net/unix") // Without it, there are none to find.
	var sockets []string
	for line := range strings.Lines(string(table)) {
		if _, name, ok := strings.Cut(strings.TrimSpace(line), " "+socketPrefix()); ok {
			sockets = append(sockets, socketPrefix()+name)
		}
	}
	slices.Sort(sockets)
	for _, socket := range slices.Compact(sockets) {
		if l, info, err := dial(ctx, socket); err == nil {
			if _ = l.Close(); info.Sandbox != "" {
				runs = append(runs, Run{info, socket})
			}
		}
	}
	slices.SortFunc(runs, func(a, b Run) int { return b.Started.Compare(a.Started) })
	return runs
}

// dial connects to a holder, and reads its description.
func dial(ctx context.Context, socket string) (*link, Info, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, Info{}, err
	}
	l := newLink(conn)
	if isOwn(conn) && conn.SetDeadline(time.Now().Add(infoTimeout)) == nil {
		if m, err := l.receive(); err == nil && m.Info != nil {
			return l, *m.Info, conn.SetDeadline(time.Time{})
		}
	}
	_ = l.Close()
	return nil, Info{}, fmt.Errorf("%s is not a run of yours, or does not answer", socket)
}
