package node

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/web"
)

// Template is what a sandbox starts from.
type Template struct {
	ID, Alias string
	// Spec has the image or the snapshot, and may have mounts, hidden paths, variables and limits.
	Spec *cordonv1.Spec
	// User and Workdir are as in Record.
	User, Workdir string
	// Setup, unless nil, is run once in a new sandbox, before Start.
	Setup func(context.Context, *Sandbox) error
	Start *Start
}

// Options is what a new sandbox has beyond its template.
type Options struct {
	// Record needs only the client's choices.
	Record Record
	Env    map[string]string
	// Volumes has the supervisor's names for the volumes in Record.
	Volumes []*cordonv1.VolumeMount
	// RequestID, unless empty, makes a repeat with the same Digest return the same sandbox. It has at most 100 bytes.
	RequestID, Digest string
}

// cleanUpTimeout bounds the removal of a sandbox whose creation failed.
const cleanUpTimeout = time.Minute

// Create launches a sandbox for a key, or fails and leaves nothing.
func (n *Node) Create(ctx context.Context, key *keys.Key, template *Template, options Options) (*Sandbox, error) {
	options.Record.Seed = keys.RandomHex(32)
	spec, err := specFor(key, template, options)
	if err != nil {
		return nil, err
	}
	var launch []client.LaunchOption
	if options.RequestID != "" {
		launch = append(launch, client.RequestID(key.ID+options.RequestID), client.RequestDigest(options.Digest))
	}
	release, err := n.reserve(ctx, key, 1)
	if err != nil {
		return nil, err
	}
	// A launch that was cut off would leave a sandbox whose id nobody has.
	sandbox, err := n.launch(context.WithoutCancel(ctx), spec, launch)
	release()
	if err != nil {
		return nil, err
	}
	web.NoteIn(ctx).Sandbox = sandbox.ID
	if sandbox.Record.Seed != options.Record.Seed {
		return sandbox, nil // An earlier request made it.
	}
	n.noteCeiling(sandbox, key)
	if template.Setup != nil {
		err = template.Setup(ctx, sandbox)
	}
	if err == nil {
		err = boot(ctx, sandbox)
	}
	if options.RequestID == "" {
		err = cmp.Or(err, ctx.Err())
	}
	if err != nil {
		n.discard(ctx, sandbox)
		return nil, err
	}
	return sandbox, nil
}

func (n *Node) launch(ctx context.Context, spec *cordonv1.Spec, options []client.LaunchOption) (*Sandbox, error) {
	box, err := n.Client.Launch(ctx, spec, options...)
	if errors.Is(err, client.ErrAlreadyExists) {
		return nil, web.Errorf(http.StatusConflict, "this Idempotency-Key was used for a different request")
	} else if err != nil {
		return nil, err
	}
	return n.read(ctx, box.ID())
}

// discard removes sandboxes that no client has been told of.
func (n *Node) discard(ctx context.Context, sandboxes ...*Sandbox) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	for _, sandbox := range sandboxes {
		if err := n.Kill(ctx, sandbox); err != nil {
			n.Log.Error("a sandbox that failed to start stays until its timeout", "sandbox", sandbox.ID, "error", err)
		}
	}
}

func specFor(key *keys.Key, template *Template, options Options) (*cordonv1.Spec, error) {
	record := options.Record
	record.Version, record.OnTimeout = recordVersion, cmp.Or(record.OnTimeout, Kill)
	record.TemplateID, record.Alias = template.ID, template.Alias
	record.User, record.Workdir, record.Start = template.User, template.Workdir, template.Start
	policy, err := record.Network.Policy(record.hasInternet(), key.Network.Policy())
	if err != nil {
		return nil, err
	}
	spec := proto.CloneOf(template.Spec)
	spec.Keep, spec.MaxDiskBytes, spec.Volumes = true, uint64(key.Disk), options.Volumes
	spec.Labels, spec.Annotations = map[string]string{OwnerLabel: key.ID, KeyLabel: key.Name}, record.annotations()
	spec.Network = &cordonv1.Network{Mode: policy.GetMode(), Allow: policy.GetAllow(), Deny: policy.GetDeny()}
	spec.Secrets = policy.GetSecrets()
	spec.Env = map[string]string{}
	maps.Copy(spec.Env, template.Spec.GetEnv())
	maps.Copy(spec.Env, options.Env)
	setIsolation(spec, key.Isolation)
	asked := spec.GetLimits()
	spec.Limits = &cordonv1.Limits{MemoryBytes: cmp.Or(asked.GetMemoryBytes(), uint64(key.Memory)), Cpus: cmp.Or(asked.GetCpus(), key.CPUs)}
	if spec.Limits.GetMemoryBytes() > uint64(key.Memory) || spec.Limits.GetCpus() > key.CPUs {
		return nil, web.Errorf(http.StatusForbidden, "the template needs more than this key's %d MiB (memory) and %g processors (cpus)", key.Memory>>20, key.CPUs)
	}
	spec.Lifetime, err = lifetime(key, record.Timeout, record.OnTimeout, savesMemory(spec))
	return spec, err
}

// Fork makes count copies of a running sandbox, or none.
func (n *Node) Fork(ctx context.Context, key *keys.Key, parent *Sandbox, count int, timeout time.Duration) ([]*Sandbox, error) {
	life, err := lifetime(key, timeout, parent.Record.OnTimeout, parent.SavesMemory())
	if err != nil {
		return nil, err
	}
	release, err := n.reserve(ctx, key, count)
	if err != nil {
		return nil, err
	}
	record, asked := parent.Record, time.Now()
	record.Timeout = timeout
	infos, err := parent.Box.Fork(context.WithoutCancel(ctx), &cordonv1.ForkRequest{
		Count: uint32(count), Lifetime: life, Metadata: &cordonv1.MetadataChange{Annotations: record.annotations()},
	})
	var forks []*Sandbox
	for _, info := range infos {
		if fork := n.remember(info, asked); fork != nil {
			forks = append(forks, fork)
		}
	}
	release()
	for _, fork := range forks {
		if err == nil {
			err = boot(ctx, fork)
		}
	}
	if err = cmp.Or(err, ctx.Err()); err != nil {
		n.discard(ctx, forks...)
		return nil, err
	}
	return forks, nil
}

// reserve holds room for count sandboxes in a key's quota, until they are in the cache and release is called.
func (n *Node) reserve(ctx context.Context, key *keys.Key, count int) (release func(), _ error) {
	if n.Draining.Load() {
		return nil, web.Errorf(http.StatusServiceUnavailable, "this node is draining, and starts no sandbox")
	}
	if err := n.fill(ctx); err != nil {
		return nil, err
	}
	if !n.tryReserve(key, count) {
		// The cache may have some that have since timed out.
		if _, err := n.list(ctx, key.ID); err != nil {
			return nil, err
		}
		if !n.tryReserve(key, count) {
			return nil, web.Errorf(http.StatusTooManyRequests, "this key may have %d sandboxes, paused ones included (sandboxes)", key.Sandboxes)
		}
	}
	return func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.reserved[key.ID] -= count
	}, nil
}

func (n *Node) tryReserve(key *keys.Key, count int) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	used := n.reserved[key.ID]
	for _, known := range n.known {
		if known.latest.Owner == key.ID {
			used++
		}
	}
	if used+count > key.Sandboxes {
		return false
	}
	if n.reserved == nil {
		n.reserved = map[string]int{}
	}
	n.reserved[key.ID] += count
	return true
}
