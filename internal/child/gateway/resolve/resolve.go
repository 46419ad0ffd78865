// Package resolve finds the real addresses and other records of a name, from the host's hosts
// file and name servers. It runs in the gateway, without privilege.
//
// Package net's resolver will not do there: it opens both files by path, and the gateway's
// root directory cannot hold current copies. It also has no cache.
package resolve

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

const (
	// recheckAfter is how long a change to either file can go unnoticed.
	recheckAfter = 100 * time.Millisecond

	maxTTL    = 30 * time.Second
	maxCached = 1024

	// QuickLookup waits up to quickTimeout. If the name servers prove unresponsive, it skips
	// them for quickPause.
	quickTimeout = 500 * time.Millisecond
	quickPause   = 30 * time.Second
)

// ErrNotFound says that a name does not exist, or has no address.
var ErrNotFound = errors.New("the name does not resolve")

// An Opener opens the present hosts file and resolv.conf. If it fails, the Resolver
// goes on with the last ones that it read.
type Opener func() (hosts, resolvConf *os.File, ok bool)

// A Resolver looks names up, and caches the answers. It is safe for concurrent use.
type Resolver struct {
	open Opener
	// offered holds the files from Offer. It is not under mu, which is held while open waits.
	offered atomic.Pointer[[2]*os.File]

	mu         sync.Mutex
	checked    time.Time
	hosts      watched[map[string][]netip.Addr]
	config     watched[config]
	cache      map[string]answer
	quietUntil time.Time // QuickLookup skips the name servers until then
}

// An answer is what the name servers said of a name.
type answer struct {
	addrs   []netip.Addr
	records []dnsmessage.ResourceBody // those that are not addresses
	missing bool                      // the name does not exist
	expires time.Time
}

// New returns a Resolver, which opens nothing until it is used.
func New(open Opener) *Resolver {
	return &Resolver{open: open, cache: map[string]answer{}, config: watched[config]{value: parseConfig("")}}
}

// Offer takes over freshly opened copies of both files, which are used even if the
// Opener fails. It never waits.
func (r *Resolver) Offer(hosts, resolvConf *os.File) {
	if unread := r.offered.Swap(&[2]*os.File{hosts, resolvConf}); unread != nil {
		_, _ = unread[0].Close(), unread[1].Close()
	}
}

// load parses and closes both files. The caller holds r.mu.
func (r *Resolver) load(hosts, resolvConf *os.File) {
	r.hosts.update(hosts, parseHosts)
	if r.config.update(resolvConf, parseConfig) {
		clear(r.cache)
		r.quietUntil = time.Time{}
	}
}

// Lookup returns at least one address for a canonical name, to which no search
// suffix is added. The families alternate, IPv4 first.
func (r *Resolver) Lookup(ctx context.Context, name string) ([]netip.Addr, error) {
	addrs, config := r.known(name)
	if len(addrs) > 0 {
		return addrs, nil
	}
	a, err := config.ask(ctx, name, dnsmessage.TypeA, dnsmessage.TypeAAAA)
	if err != nil {
		return nil, err
	}
	a.addrs = interleave(a.addrs)
	if time.Now().Before(a.expires) {
		r.mu.Lock()
		defer r.mu.Unlock()
		if len(r.cache) == maxCached {
			clear(r.cache)
		}
		r.cache[name] = a
	}
	return a.addrs, nil
}

// Records returns a canonical name's SRV, TXT or MX records, with aliases followed. It caches
// nothing. The error is ErrNotFound only if the name does not exist.
func (r *Resolver) Records(ctx context.Context, name string, kind dnsmessage.Type) ([]dnsmessage.ResourceBody, error) {
	_, config := r.known("")
	a, err := config.ask(ctx, name, kind)
	if errors.Is(err, ErrNotFound) && !a.missing {
		return nil, nil
	}
	return a.records, err
}

// Known returns what Lookup would without asking a name server, which may be nothing.
func (r *Resolver) Known(name string) []netip.Addr {
	addrs, _ := r.known(name)
	return addrs
}

// QuickLookup is Lookup for a host whose name servers may never answer. It returns
// what can be learnt quickly, which may be nothing.
func (r *Resolver) QuickLookup(ctx context.Context, name string) []netip.Addr {
	addrs, _ := r.known(name)
	r.mu.Lock()
	resting := time.Now().Before(r.quietUntil)
	r.mu.Unlock()
	if len(addrs) > 0 || resting {
		return addrs
	}
	brief, cancel := context.WithTimeout(ctx, quickTimeout)
	defer cancel()
	addrs, err := r.Lookup(brief, name)
	// Pause only if the servers do not answer for the root zone either. One slow name, which
	// the workload may control, must not hide other names' addresses from the guard.
	if err != nil && brief.Err() != nil && ctx.Err() == nil && !r.serversAnswer(ctx) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.quietUntil = time.Now().Add(quickPause)
	}
	return addrs
}

func (r *Resolver) serversAnswer(ctx context.Context) bool {
	brief, cancel := context.WithTimeout(ctx, quickTimeout)
	defer cancel()
	_, config := r.known("")
	_, _ = config.ask(brief, "", dnsmessage.TypeA, dnsmessage.TypeAAAA) // any outcome in time will do
	return brief.Err() == nil
}

// known returns a name's addresses from the hosts file or the cache, if any, and the
// current resolv.conf settings.
func (r *Resolver) known(name string) ([]netip.Addr, config) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if files := r.offered.Swap(nil); files != nil {
		r.load(files[0], files[1])
	}
	if time.Since(r.checked) > recheckAfter {
		r.checked = time.Now()
		if hosts, resolvConf, ok := r.open(); ok {
			r.load(hosts, resolvConf)
		}
	}
	if addrs := r.hosts.value[name]; len(addrs) > 0 {
		return interleave(addrs), r.config.value
	}
	if a := r.cache[name]; time.Now().Before(a.expires) {
		return a.addrs, r.config.value
	}
	return nil, r.config.value
}

// maxAddrs bounds the addresses that are tried for one connection.
const maxAddrs = 16

// interleave alternates IPv4 and IPv6 addresses, IPv4 first, and keeps at most maxAddrs.
func interleave(addrs []netip.Addr) (out []netip.Addr) {
	var v4, v6 []netip.Addr
	for _, addr := range addrs {
		if addr.Is4() {
			v4 = append(v4, addr)
		} else {
			v6 = append(v6, addr)
		}
	}
	for i := range max(len(v4), len(v6)) {
		out = append(out, v4[min(i, len(v4)):min(i+1, len(v4))]...)
		out = append(out, v6[min(i, len(v6)):min(i+1, len(v6))]...)
	}
	return out[:min(len(out), maxAddrs)]
}
