// Package store keeps a fleet's templates and snapshots in an OCI registry, with a repository for
// each API key. The registry says what each name stands for, and a node's snapshots are a cache of
// it. The supervisor moves the files. The package needs no privilege.
package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"golang.org/x/sync/singleflight"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// refsTimeout bounds work on names. The supervisor bounds the transfers of files.
	refsTimeout   = 20 * time.Second
	sweepInterval = time.Minute
	// sweepTimeout is short, since a list of snapshots waits for a sweep.
	sweepTimeout = 3 * time.Second
)

// Store is one node's use of the registry. It is a template.Shared.
type Store struct {
	node   *node.Node
	prefix name.Repository
	// release removes an image that nothing needs.
	release func(ctx context.Context, digest string)
	pulls   singleflight.Group

	mu sync.Mutex
	// open keeps each key's token for the registry, so that a name costs one request.
	open map[string]*remote.Puller
}

// New returns the store beneath prefix, a REGISTRY/PATH. It uses the login in Docker's config.
func New(n *node.Node, prefix string, release func(ctx context.Context, digest string)) (*Store, error) {
	parsed, err := name.NewRepository(prefix, name.StrictValidation)
	if err != nil {
		return nil, fmt.Errorf("%q is not a REGISTRY/PATH: %w", prefix, err)
	}
	return &Store{node: n, prefix: parsed, release: release, open: map[string]*remote.Puller{}}, nil
}

func (s *Store) repositoryOf(key string) name.Repository {
	return s.prefix.Repo(s.prefix.RepositoryStr(), key)
}

// with calls use on a key's repository, and words its failure for a client.
func (s *Store) with(ctx context.Context, key string, use func(context.Context, *repository) error) error {
	ctx, cancel := context.WithTimeout(ctx, refsTimeout)
	defer cancel()
	options := []remote.Option{remote.WithAuthFromKeychain(authn.DefaultKeychain), remote.WithTransport(secure{})}
	// Neither can fail with these options. A pusher skips what it has pushed before, so it serves once.
	r := &repository{Repository: s.repositoryOf(key)}
	r.pusher, _ = remote.NewPusher(options...)
	s.mu.Lock()
	if s.open[key] == nil {
		s.open[key], _ = remote.NewPuller(options...)
	}
	r.puller = s.open[key]
	s.mu.Unlock()
	err := use(ctx, r)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// A puller remembers a failed login, and the login may have been replaced.
	s.mu.Lock()
	delete(s.open, key)
	s.mu.Unlock()
	return s.failed(err)
}

// secure is a transport that never falls back to plain HTTP, as the library would for a private address.
type secure struct{}

func (secure) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" {
		return nil, errors.New("the registry must have TLS")
	}
	return remote.DefaultTransport.RoundTrip(r)
}

// failed logs a cause, which names the operator's registry. The status is not 503, since another node would fare no better.
func (s *Store) failed(cause error) error {
	s.node.Log.Error("cannot use the fleet's registry", "error", cause)
	return web.Errorf(http.StatusBadGateway, "the registry that holds templates and snapshots cannot be used now; the node's log says why")
}

// credentialsFor returns a repository's login, for the supervisor, or nil.
func credentialsFor(ctx context.Context, repository name.Repository) (*cordonv1.RegistryCredentials, error) {
	found, err := authn.Resolve(ctx, authn.DefaultKeychain, repository)
	if err != nil || found == authn.Anonymous {
		return nil, err
	}
	login, err := authn.Authorization(ctx, found)
	if err != nil {
		return nil, err
	} else if login.IdentityToken != "" {
		return &cordonv1.RegistryCredentials{Username: "<token>", Password: login.IdentityToken}, nil
	}
	return &cordonv1.RegistryCredentials{Username: login.Username, Password: login.Password}, nil
}

// Prefetch has the supervisor store one of the operator's images, unless it has. A launch has no login to pull with.
func (s *Store) Prefetch(ctx context.Context, reference string) error {
	parsed, err := name.ParseReference(reference)
	if err != nil {
		return err
	}
	credentials, err := credentialsFor(ctx, parsed.Context())
	if err == nil {
		_, err = s.node.Client.PullImage(ctx, &cordonv1.PullImageRequest{Image: &cordonv1.Image{Reference: reference}, Credentials: credentials}, nil)
	}
	return err
}

// Put pushes a snapshot, unless the registry has it, and points each ref at it. A build that so
// loses its last tag is deleted, as on a single machine.
func (s *Store) Put(ctx context.Context, key string, refs []string, snapshot string) error {
	digest, err := s.push(ctx, key, snapshot)
	if err != nil {
		return err
	}
	return s.change(ctx, key, refs, func(p pointer) bool { return !p.isBuildID() }, func(ctx context.Context, r *repository, ref string, _ bool) error {
		_, err := r.write(ctx, r.tagOf(ref), pointer{Ref: ref, Snapshot: snapshot, Digest: digest})
		return err
	})
}

// Delete removes refs, and each snapshot that none leads to any more.
func (s *Store) Delete(ctx context.Context, key string, refs []string) error {
	return s.change(ctx, key, refs, func(pointer) bool { return true }, func(ctx context.Context, r *repository, ref string, exists bool) error {
		if !exists {
			return nil
		}
		return r.erase(ctx, ref)
	})
}

// change edits each ref, and then collects the snapshots that they led to.
func (s *Store) change(ctx context.Context, key string, refs []string, keeps func(pointer) bool, edit func(_ context.Context, _ *repository, ref string, exists bool) error) error {
	before := map[string]pointer{}
	for _, ref := range refs {
		if err := s.with(ctx, key, func(ctx context.Context, r *repository) error {
			old, err := r.read(ctx, r.tagOf(ref))
			if err == nil {
				before[old.Snapshot] = old
			} else if !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			return edit(ctx, r, ref, err == nil)
		}); err != nil {
			return err
		}
	}
	for _, old := range before {
		// A failure is logged, and costs only room.
		_ = s.with(ctx, key, func(ctx context.Context, r *repository) error { return r.collect(ctx, old, keeps) })
	}
	return nil
}

func (s *Store) push(ctx context.Context, key, snapshot string) (digest string, _ error) {
	tag := s.repositoryOf(key).Tag(snapshotTag + snapshot)
	if err := s.with(ctx, key, func(ctx context.Context, r *repository) error {
		found, err := r.puller.Head(ctx, tag)
		if err == nil {
			digest = found.Digest.String()
		} else if !isAbsent(err) {
			return err
		}
		return nil
	}); err != nil || digest != "" {
		return digest, err
	}
	credentials, err := credentialsFor(ctx, s.prefix)
	if err != nil {
		return "", s.failed(err)
	}
	pushed, err := s.node.Client.PushSnapshot(ctx, &cordonv1.PushSnapshotRequest{Name: snapshot, Reference: tag.String(), Credentials: credentials})
	if err != nil {
		return "", s.failedHere(err)
	}
	_, digest, _ = strings.Cut(pushed, "@")
	return digest, nil
}

// failedHere is failed for the supervisor's errors. A node that is full says so, and another is tried.
func (s *Store) failedHere(err error) error {
	if web.AsError(err).Status == http.StatusServiceUnavailable {
		return err
	}
	return s.failed(err)
}

// List returns the refs that start with prefix, which has a template's whole id.
func (s *Store) List(ctx context.Context, key, prefix string) (refs []string, _ error) {
	err := s.with(ctx, key, func(ctx context.Context, r *repository) error {
		pointers, err := r.siblings(ctx, prefix)
		for _, p := range pointers {
			if strings.HasPrefix(p.Ref, prefix) {
				refs = append(refs, p.Ref)
			}
		}
		return err
	})
	return refs, err
}

// Get returns the name of the snapshot that ref points at, once this node has it, or fs.ErrNotExist.
func (s *Store) Get(ctx context.Context, key, ref string) (string, error) {
	var p pointer
	if err := s.with(ctx, key, func(ctx context.Context, r *repository) (err error) {
		p, err = r.read(ctx, r.tagOf(ref))
		return err
	}); err != nil {
		return "", err
	}
	// The pull goes on when its client gives up, so that the client's next try finds it done.
	select {
	case result := <-s.pulls.DoChan(key+p.Snapshot, func() (any, error) { return nil, s.fetch(context.WithoutCancel(ctx), key, p) }):
		return p.Snapshot, result.Err
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func (s *Store) cached(ctx context.Context, key string) ([]*cordonv1.Snapshot, error) {
	return s.node.Client.Snapshots(ctx, &cordonv1.ListSnapshotsRequest{Labels: map[string]string{node.OwnerLabel: key}})
}

func (s *Store) fetch(ctx context.Context, key string, p pointer) error {
	cached, err := s.cached(ctx, key)
	if err != nil || slices.ContainsFunc(cached, func(c *cordonv1.Snapshot) bool { return c.GetName() == p.Snapshot }) {
		return err
	}
	credentials, err := credentialsFor(ctx, s.prefix)
	if err != nil {
		return s.failed(err)
	}
	// With Verify the image gets no name, so it goes when its snapshot does.
	image, err := s.node.Client.PullImage(ctx, &cordonv1.PullImageRequest{
		Image: &cordonv1.Image{Reference: s.repositoryOf(key).Digest(p.Digest).String()}, Credentials: credentials, Verify: true,
	}, nil)
	if err != nil {
		return s.failedHere(err)
	}
	if _, err := s.node.Client.ImportSnapshot(ctx, image.GetDigest(), p.Snapshot); err != nil {
		s.release(ctx, image.GetDigest())
		return s.failedHere(err)
	}
	return nil
}

// Sweep drops this node's copies of a key's snapshots that have been deleted or replaced on any node.
// A snapshot that the registry merely lacks stays, so a registry that loses its data takes no copy along.
func (s *Store) Sweep(ctx context.Context, key string) error {
	cached, err := s.cached(ctx, key)
	if err != nil || len(cached) == 0 {
		return err
	}
	var deleted []string
	err = s.with(ctx, key, func(ctx context.Context, r *repository) (err error) {
		ctx, cancel := context.WithTimeout(ctx, sweepTimeout)
		defer cancel()
		deleted, err = r.tags(ctx, deletedTag)
		return err
	})
	for _, snapshot := range cached {
		if slices.Contains(deleted, snapshot.GetName()) {
			removal := s.node.Client.RemoveSnapshot(ctx, &cordonv1.RemoveSnapshotRequest{Name: snapshot.GetName()})
			if removal != nil && web.AsError(removal).Status != http.StatusNotFound {
				err = cmp.Or(err, removal)
			}
			s.release(ctx, snapshot.GetImage())
		}
	}
	return err
}

// Run sweeps for each key from time to time, until ctx ends.
func (s *Store) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(sweepInterval):
		}
		for _, key := range s.node.Keys.All() {
			if err := s.Sweep(ctx, key.ID); err != nil {
				s.node.Log.Warn("cannot drop the copies of deleted snapshots", "key", key.Name, "error", err)
			}
		}
	}
}
