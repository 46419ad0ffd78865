package node

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"time"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/template/guest"
	"github.com/cordon/cordon/internal/remote/web"
)

// Template is what a sandbox starts from.
type Template struct {
	ID, Alias string
	// Spec has the image or the snapshot, and may have mounts, hidden paths, variables and limits.
	Spec *cordonv1.Spec
	// User and Workdir are as in Record.
	User, Workdir string
	// Setup, unless nil, is run in a new sandbox, before Start. It may be run again.
	Setup func(context.Context, *Sandbox) error
	Start *guest.Startup
}

// Options is what a new sandbox has beyond its template.
type Options struct {
	// Record needs only the client's choices.
	Record Record
	Env    map[string]string
	// Volumes has the supervisor's names for the volumes in Record.
	Volumes []*cordonv1.VolumeMount
	// IdempotencyKey, unless empty, makes a repeat return the same sandbox, if it has the same Record.Request.
	IdempotencyKey string
}

// cleanUpTimeout bounds the removal of a sandbox whose creation failed.
const cleanUpTimeout = time.Minute

// Create launches a sandbox for a key, or fails and leaves nothing.
func (n *Node) Create(ctx context.Context, key *keys.Key, template *Template, options Options) (*Sandbox, error) {
	if options.IdempotencyKey != "" {
		return n.createOnce(ctx, key, template, options)
	}
	return n.create(ctx, key, template, options)
}

func (n *Node) create(ctx context.Context, key *keys.Key, template *Template, options Options) (*Sandbox, error) {
	sandbox, err := n.launch(ctx, key, template, options)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(prepare(ctx, template, sandbox), ctx.Err()); err != nil {
		n.discard(ctx, sandbox)
		return nil, err
	}
	return sandbox, nil
}

func (n *Node) launch(ctx context.Context, key *keys.Key, template *Template, options Options) (*Sandbox, error) {
	spec, err := specFor(key, template, options)
	if err != nil {
		return nil, err
	}
	release, err := n.reserve(ctx, key, 1)
	if err != nil {
		return nil, err
	}
	defer release()
	// A launch that was cut off would leave a sandbox whose id nobody has.
	ctx = context.WithoutCancel(ctx)
	box, err := n.Client.Launch(ctx, spec)
	if err != nil {
		return nil, ExplainMemory(err, "a template that is built on it with fromTemplate")
	}
	sandbox, err := n.read(ctx, box.ID())
	if err != nil {
		return nil, err
	}
	web.NoteIn(ctx).Sandbox = sandbox.ID
	// The supervisor may have chosen gVisor, which pauses in another way.
	if sandbox.Record.OnTimeout == Pause && sandbox.SavesMemory() != savesMemory(spec) {
		if err := setTimeout(ctx, key, sandbox, sandbox.Record.Timeout); err != nil {
			n.discard(ctx, sandbox)
			return nil, err
		}
	}
	return sandbox, nil
}

// prepare makes a new sandbox ready for its client.
func prepare(ctx context.Context, template *Template, sandbox *Sandbox) error {
	if template.Setup != nil {
		if err := template.Setup(ctx, sandbox); err != nil {
			return err
		}
	}
	return boot(ctx, sandbox)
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
	record.Version, record.Seed, record.OnTimeout = recordVersion, keys.RandomHex(32), cmp.Or(record.OnTimeout, Kill)
	record.Idempotency, record.Ceiling = idempotencyOf(options.IdempotencyKey), ceilingOf(key)
	record.TemplateID, record.Alias = template.ID, template.Alias
	record.User, record.Workdir, record.Start = template.User, template.Workdir, template.Start
	policy, err := record.Network.Policy(record.hasInternet(), key.Network.Policy())
	if err != nil {
		return nil, err
	}
	spec := proto.CloneOf(template.Spec)
	spec.Keep, spec.MaxDiskBytes, spec.Volumes = true, uint64(key.Disk), options.Volumes
	spec.Labels, spec.Annotations = map[string]string{OwnerLabel: key.ID, KeyLabel: key.Name}, record.annotations()
	spec.Network, spec.Secrets = networkOf(policy), policy.GetSecrets()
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
	record.Timeout, record.Idempotency = timeout, ""
	infos, err := parent.Box.Fork(context.WithoutCancel(ctx), &cordonv1.ForkRequest{
		Count: uint32(count), Lifetime: life, Metadata: &cordonv1.MetadataChange{Annotations: record.annotations()},
	})
	err = ExplainMemory(err, `createSnapshot({mode: "filesystem"})`)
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
