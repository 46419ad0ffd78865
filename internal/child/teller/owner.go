package teller

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/initmsg"
)

// maxLinks bounds the descriptors that one search looks at.
const maxLinks = 50_000

// socketsOf returns the sandbox's sockets that fit s, each as its link in /proc/PID/fd reads.
func socketsOf(s initmsg.Socket) (links []string) {
	table := "/proc/net/tcp"
	if s.UDP {
		table = "/proc/net/udp"
	}
	for _, name := range []string{table, table + "6"} {
		text, _ := os.ReadFile(name) // A host without IPv6 has no such table.
		links = append(links, matching(string(text), s)...)
	}
	return links
}

// matching returns the links of the sockets in one of /proc/net's tables that fit s.
func matching(table string, s initmsg.Socket) (links []string) {
	const local, remote, state, inode, synSent = 1, 2, 3, 9, "02"
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) <= inode || fields[inode] == "0" || portOf(fields[local]) != s.LocalPort {
			continue
		}
		// A resolver need not connect its UDP socket, and gVisor shows no peer until the handshake is over.
		if port := portOf(fields[remote]); port == s.RemotePort || port == 0 && (s.UDP || fields[state] == synSent) {
			links = append(links, "socket:["+fields[inode]+"]")
		}
	}
	return links
}

func portOf(address string) uint16 {
	_, hex, _ := strings.Cut(address, ":")
	port, _ := strconv.ParseUint(hex, 16, 16)
	return uint16(port)
}

// ownerOf returns a process that has one of the sockets open, or 0. It tries the newest first.
func ownerOf(links []string) int {
	if len(links) == 0 {
		return 0
	}
	left, link := maxLinks, make([]byte, 64)
	for _, pid := range slices.Backward(numbersIn("/proc")) {
		dir := "/proc/" + strconv.Itoa(pid) + "/fd/"
		for _, fd := range numbersIn(dir) {
			if left--; left == 0 {
				return 0
			}
			if n, err := unix.Readlink(dir+strconv.Itoa(fd), link); err == nil && slices.Contains(links, string(link[:n])) {
				return pid
			}
		}
	}
	return 0
}

// numbersIn returns the entries of a directory whose names are numbers.
func numbersIn(path string) (numbers []int) {
	dir, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(maxLinks) // A process may end meanwhile.
	for _, name := range names {
		if n, err := strconv.Atoi(name); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers
}
