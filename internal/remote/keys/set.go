package keys

import (
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/cordon/cordon/internal/remote/web"
)

// Header carries the API key.
const Header = "X-Api-Key"

// Set is the keys of a file, as it is now. A file that has become bad leaves the earlier keys in force.
type Set struct {
	path string
	log  *slog.Logger

	mu      sync.Mutex
	version web.FileVersion
	byHash  map[string]*Key
	byID    map[string]*Key
	loads   map[string]*load
}

// load is what one key is using. It outlasts a reload.
type load struct {
	limiter  *rate.Limiter
	requests int
}

// Open reads a file of keys.
func Open(path string, log *slog.Logger) (*Set, error) {
	s := &Set{path: path, log: log, version: web.VersionOf(path), loads: map[string]*load{}}
	return s, s.read()
}

func (s *Set) read() error {
	keys, err := Load(s.path)
	if err != nil {
		return err
	}
	s.byHash, s.byID = map[string]*Key{}, map[string]*Key{}
	for _, key := range keys {
		s.byHash[key.Hash], s.byID[key.ID] = key, key
		if s.loads[key.ID] == nil {
			s.loads[key.ID] = &load{}
		}
		if load := s.loads[key.ID]; load.limiter == nil || load.limiter.Burst() != key.Rate {
			load.limiter = rate.NewLimiter(rate.Limit(key.Rate), key.Rate)
		}
	}
	return nil
}

// refresh reads the file if it has changed. A stat for each request costs microseconds,
// and means that a key works, or has stopped working, as soon as its command returns. The caller holds mu.
func (s *Set) refresh() {
	version := web.VersionOf(s.path)
	if version == s.version {
		return
	}
	s.version = version
	if err := s.read(); err != nil {
		s.log.Error("the earlier keys stay in force", "error", err)
		return
	}
	s.log.Info("read the keys again", "keys", len(s.byID))
}

// ByID returns the key that has an id, or nil if it has been removed.
func (s *Set) ByID(id string) *Key {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refresh()
	return s.byID[id]
}

// All returns the keys, in no order.
func (s *Set) All() []*Key {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refresh()
	return slices.Collect(maps.Values(s.byID))
}

// Authenticate returns a request's key. It charges nothing to it.
func (s *Set) Authenticate(r *http.Request) (*Key, error) {
	secret := r.Header.Get(Header)
	if secret == "" {
		return nil, web.Errorf(http.StatusUnauthorized, "the request has no API key in %s", Header)
	}
	hash := hashOf(secret)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refresh()
	key := s.byHash[hash]
	if key == nil {
		return nil, web.Errorf(http.StatusUnauthorized, "this server has no such API key")
	}
	web.NoteOf(r).Key = key.Name
	return key, nil
}

// Enter counts a request of the key's as in progress, until leave is called.
func (s *Set) Enter(key *Key) (leave func(), _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	load := s.loads[key.ID]
	if load.requests >= key.Requests {
		return nil, web.Errorf(http.StatusTooManyRequests, "this key has %d requests in progress, which is its quota (requests)", key.Requests)
	}
	load.requests++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		load.requests--
	}, nil
}

func (s *Set) withinRate(key *Key) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.loads[key.ID].limiter.AllowN(time.Now(), 1)
}

// Handler is a web.Handler for a request whose key is known.
type Handler func(w http.ResponseWriter, r *http.Request, key *Key) error

// Require passes on the requests that have a key, and are within its rate and its quota of requests.
func (s *Set) Require(next Handler) web.Handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		key, err := s.Authenticate(r)
		if err != nil {
			return err
		}
		if !s.withinRate(key) {
			w.Header().Set("Retry-After", "1")
			return web.Errorf(http.StatusTooManyRequests, "this key may make %d calls in a second (rate)", key.Rate)
		}
		leave, err := s.Enter(key)
		if err != nil {
			return err
		}
		defer leave()
		return next(w, r, key)
	}
}
