// Package build serves the SDK's template builder. A build runs in a sandbox of its key's, and ends as a snapshot
// in the catalog. Until then it is known only to this process, so a restart fails it. It needs no privilege.
package build

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"math"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/template"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// maxRunning is how many builds one key may run at once.
	maxRunning = 8
	// maxIdle is how many of a key's builds that wait or have ended are remembered.
	maxIdle = 64
	// maxWait is how long a build waits for its uploads and its steps.
	maxWait = 2 * time.Hour
	// minMemoryMB is the least that a template may ask for.
	minMemoryMB = 32
)

// Service is the builds of one node.
type Service struct {
	// Secure says that clients reach the server by HTTPS.
	Secure bool

	catalog *template.Catalog
	node    *node.Node
	running sync.WaitGroup
	// life ends the running builds.
	life context.Context //nolint:containedctx // Builds outlast the requests that start them.
	end  context.CancelCauseFunc

	mu sync.Mutex
	// builds has each key's, oldest first, and uploads each key's. Both are by key id.
	builds  map[string][]*build
	uploads map[string][]*upload
}

// Open removes what the builds of an earlier cordon-api have left, and returns a service to be closed.
func Open(ctx context.Context, catalog *template.Catalog) (*Service, error) {
	s := &Service{catalog: catalog, node: catalog.Node, builds: map[string][]*build{}, uploads: map[string][]*upload{}}
	left, err := s.node.Unlisted(ctx)
	for _, sandbox := range left {
		err = errors.Join(err, s.node.Kill(ctx, sandbox))
		catalog.ReleaseImage(ctx, sandbox.Info.GetSpec().GetImage().GetReference())
	}
	if err = errors.Join(err, catalog.DiscardUnfinished(ctx)); err != nil {
		return nil, err
	}
	s.life, s.end = context.WithCancelCause(context.WithoutCancel(ctx))
	return s, nil
}

// Close fails the running builds, and waits until they have left nothing.
func (s *Service) Close() {
	s.mu.Lock()
	s.end(errors.New("the server is stopping"))
	s.mu.Unlock()
	s.running.Wait()
}

// Register adds the calls to a mux.
func (s *Service) Register(mux *http.ServeMux) {
	for pattern, handler := range map[string]keys.Handler{
		"POST /v3/templates":                        s.request,
		"GET /templates/{id}/files/{hash}":          s.uploadLink,
		"POST /v2/templates/{id}/builds/{build}":    s.start,
		"GET /templates/{id}/builds/{build}/status": s.status,
	} {
		mux.Handle(pattern, s.node.Keys.Require(handler))
	}
	mux.Handle("PUT /templates/{id}/files/{hash}", web.Handler(s.receive))
}

// newID returns a build's id. Its end is a checksum, by which a build that was lost is told from one that never was.
func (s *Service) newID(key *keys.Key, templateID string) string {
	return withChecksum(key, templateID, keys.RandomHex(6)) + s.node.Tag
}

func withChecksum(key *keys.Key, templateID, start string) string {
	sum := sha256.Sum256([]byte(key.ID + templateID + start))
	return (start + hex.EncodeToString(sum[:]))[:node.IDLength]
}

func (s *Service) request(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	var body struct {
		Name          string   `json:"name"`
		Alias         string   `json:"alias"`
		Tags          []string `json:"tags"`
		CPUCount      uint32   `json:"cpuCount"`
		MemoryMB      uint32   `json:"memoryMB"`
		MinFreeDiskMB uint32   `json:"minFreeDiskMb"`
	}
	if err := web.Decode(w, r, &body); err != nil {
		return err
	}
	target, err := s.catalog.NewTarget(key, cmp.Or(body.Name, body.Alias), body.Tags)
	switch {
	case err != nil:
		return err
	case body.MemoryMB != 0 && body.MemoryMB < minMemoryMB:
		return web.Invalid("memoryMB must be at least %d", minMemoryMB)
	case uint64(body.MemoryMB) > uint64(key.Memory>>20):
		return web.Errorf(http.StatusForbidden, "memoryMB is above this key's %d MiB (memory)", key.Memory>>20)
	case float64(body.CPUCount) > math.Ceil(key.CPUs):
		return web.Errorf(http.StatusForbidden, "cpuCount is above this key's %g processors (cpus)", key.CPUs)
	case uint64(body.MinFreeDiskMB) > uint64(key.Disk>>20):
		return web.Errorf(http.StatusForbidden, "minFreeDiskMb is above this key's %d MiB (disk)", key.Disk>>20)
	}
	if err := s.catalog.CheckRoom(r.Context(), key, target); err != nil {
		return err
	}
	b := &build{
		id: s.newID(key, target.ID), owner: key.ID, target: target, state: waiting,
		limits: &cordonv1.Limits{MemoryBytes: uint64(body.MemoryMB) << 20, Cpus: min(float64(body.CPUCount), key.CPUs)},
	}
	s.add(b)
	names := []string{target.Name}
	return web.Reply(w, http.StatusAccepted, map[string]any{
		"templateID": target.ID, "buildID": b.id, "names": names, "aliases": names, "tags": target.Tags, "public": false,
	})
}

// add remembers a build, in place of its key's oldest idle one if there are too many.
func (s *Service) add(b *build) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if builds := s.builds[b.owner]; len(builds) >= maxIdle+maxRunning {
		at := slices.IndexFunc(builds, func(old *build) bool { return old.state != building })
		builds[at].expiry.Stop()
		s.builds[b.owner] = slices.Delete(builds, at, at+1)
		s.dropUnneeded(b.owner)
	}
	s.builds[b.owner] = append(s.builds[b.owner], b)
	b.expiry = time.AfterFunc(maxWait, func() {
		s.finish(b, waiting, &failure{Message: "the build was not started within " + maxWait.String()})
	})
}

// finish ends a build that is in the state from. It is ready unless it has a failure.
func (s *Service) finish(b *build, from state, why *failure) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b.state != from {
		return
	}
	if b.state, b.failure = ready, why; why != nil {
		b.state = failed
	}
	s.dropUnneeded(b.owner)
}

// find returns the build in a request's path, or nil. The caller holds mu.
func (s *Service) find(r *http.Request, key *keys.Key) *build {
	for _, b := range s.builds[key.ID] {
		if b.id == r.PathValue("build") && b.target.ID == r.PathValue("id") {
			return b
		}
	}
	return nil
}

func noBuild(r *http.Request) error {
	return web.Errorf(http.StatusNotFound, "there is no build %.64q; if the server has restarted since it was requested, build again", r.PathValue("build"))
}

func (s *Service) start(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	var p plan
	if err := web.Decode(w, r, &p); err != nil {
		return err
	}
	if err := s.begin(r, key, &p); err != nil {
		return err
	}
	return web.Reply(w, http.StatusAccepted, nil)
}

func (s *Service) begin(r *http.Request, key *keys.Key, p *plan) error {
	invalid := p.check(key)
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.find(r, key)
	switch {
	case b == nil:
		return noBuild(r)
	case b.state != waiting:
		return web.Errorf(http.StatusConflict, "the build has been started already")
	case s.life.Err() != nil:
		return web.Errorf(http.StatusServiceUnavailable, "%v", context.Cause(s.life))
	case len(slices.DeleteFunc(slices.Clone(s.builds[key.ID]), func(b *build) bool { return b.state != building })) >= maxRunning:
		return web.Errorf(http.StatusTooManyRequests, "a key may run %d builds at once", maxRunning)
	}
	b.expiry.Stop()
	if err := cmp.Or(invalid, s.checkUploads(b, p.Steps)); err != nil {
		b.state, b.failure = failed, &failure{Message: err.Error()}
		s.dropUnneeded(b.owner)
		return err
	}
	b.state = building
	s.running.Go(func() { s.finish(b, building, s.run(key, b, p)) })
	return nil
}

type report struct {
	TemplateID string     `json:"templateID"`
	BuildID    string     `json:"buildID"`
	Status     state      `json:"status"`
	Reason     *failure   `json:"reason,omitzero"`
	LogEntries []logEntry `json:"logEntries"`
	// Logs is required by the protocol, and empty.
	Logs [0]string `json:"logs"`
}

func (s *Service) status(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	if err := web.OnlyParameters(r, "logsOffset"); err != nil {
		return err
	}
	offset, err := strconv.ParseUint(cmp.Or(r.URL.Query().Get("logsOffset"), "0"), 10, 31)
	if err != nil {
		return web.Invalid("logsOffset is not a number of entries")
	}
	answer := report{TemplateID: r.PathValue("id"), BuildID: r.PathValue("build"), Status: ready, LogEntries: []logEntry{}}
	s.mu.Lock()
	b := s.find(r, key)
	if b != nil {
		answer.Status, answer.Reason, answer.LogEntries = b.state, b.failure, b.log.from(int(offset))
	}
	s.mu.Unlock()
	if b == nil {
		if len(answer.BuildID) < node.IDLength || answer.BuildID[:node.IDLength] != withChecksum(key, answer.TemplateID, answer.BuildID[:12]) {
			return noBuild(r)
		}
		if _, err := s.catalog.Find(r.Context(), key, answer.TemplateID+":"+answer.BuildID); err != nil {
			if web.AsError(err).Status != http.StatusNotFound {
				return err
			}
			answer.Status, answer.Reason = failed, &failure{Message: "the build was cut off by a restart of the server, or has since been replaced or deleted"}
		}
	}
	return web.Reply(w, http.StatusOK, answer)
}
