package resolve

import (
	"io"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// maxFile leaves room for the hosts files that block advertisements.
	maxFile = 16 << 20

	// The C library's limit and defaults.
	maxServers      = 3
	defaultTimeout  = 5 * time.Second
	defaultAttempts = 2
)

// watched caches the parsed content of a file, with the file's metadata to detect a change.
type watched[T any] struct {
	value T
	from  os.FileInfo
}

// update parses file unless it is unchanged, closes it, and reports a change.
func (w *watched[T]) update(file *os.File, parse func(string) T) bool {
	defer file.Close()
	info, err := file.Stat()
	if err != nil || w.from != nil && os.SameFile(info, w.from) && info.Size() == w.from.Size() && info.ModTime().Equal(w.from.ModTime()) {
		return false
	}
	text, err := io.ReadAll(io.LimitReader(file, maxFile))
	if err != nil {
		return false
	}
	w.value, w.from = parse(string(text)), info
	return true
}

// fieldsOf returns the words of a line, without its comment.
func fieldsOf(line string) []string {
	if i := strings.IndexAny(line, "#;"); i >= 0 {
		line = line[:i]
	}
	return strings.Fields(line)
}

func parseHosts(text string) map[string][]netip.Addr {
	hosts := map[string][]netip.Addr{}
	for line := range strings.Lines(text) {
		fields := fieldsOf(line)
		if len(fields) < 2 {
			continue
		}
		addr, err := netip.ParseAddr(fields[0])
		if err != nil {
			continue
		}
		addr = addr.WithZone("").Unmap()
		for _, name := range fields[1:] {
			name = strings.ToLower(strings.TrimSuffix(name, "."))
			if len(hosts[name]) < maxAddrs && !slices.Contains(hosts[name], addr) {
				hosts[name] = append(hosts[name], addr)
			}
		}
	}
	return hosts
}

// config is the part of resolv.conf that the Resolver uses.
type config struct {
	servers  []netip.AddrPort
	timeout  time.Duration
	attempts int
	tcp      bool
}

func parseConfig(text string) config {
	c := config{timeout: defaultTimeout, attempts: defaultAttempts}
	for line := range strings.Lines(text) {
		switch fields := fieldsOf(line); {
		case len(fields) < 2:
		case fields[0] == "nameserver":
			if addr, err := netip.ParseAddr(fields[1]); err == nil && len(c.servers) < maxServers {
				c.servers = append(c.servers, netip.AddrPortFrom(addr.Unmap(), 53))
			}
		case fields[0] == "options":
			for _, option := range fields[1:] {
				c.setOption(option)
			}
		}
	}
	if len(c.servers) == 0 {
		c.servers = []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:53"), netip.MustParseAddrPort("[::1]:53")}
	}
	return c
}

func (c *config) setOption(option string) {
	name, value, _ := strings.Cut(option, ":")
	switch n, err := strconv.Atoi(value); {
	case name == "use-vc":
		c.tcp = true
	case name == "timeout" && err == nil:
		c.timeout = time.Duration(min(max(n, 1), 30)) * time.Second
	case name == "attempts" && err == nil:
		c.attempts = min(max(n, 1), 5)
	}
}
