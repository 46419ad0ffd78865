package volumes

import (
	"context"
	"errors"
	"path"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/template"
	"github.com/cordon/cordon/internal/remote/web"
)

// No path on the host leads to a volume's files, so they are reached through a helper: a sandbox
// that has the volume, no network and no command, and ends by itself when it is idle.
const (
	mountPoint   = "/volume"
	helperIdle   = 30 * time.Second
	helperMemory = 256 << 20
	// maxLinks is how many symbolic links one path may pass through, as in Linux.
	maxLinks = 40
)

func (v volume) helperName() string { return v.GetName() + "-files" }

// open returns the volume's helper, which it launches unless that is running.
func (s *Service) open(ctx context.Context, key *keys.Key, v volume) (*client.Sandbox, error) {
	box := s.Node.Client.Sandbox(v.helperName()).As("root")
	// The call also starts its idle time again.
	_, err := box.Stat(ctx, mountPoint)
	if errors.Is(err, client.ErrSandboxNotFound) || errors.Is(err, client.ErrSandboxNotRunning) {
		_, err, _ = s.launching.Do(v.GetName(), func() (any, error) { return nil, s.launch(context.WithoutCancel(ctx), key, v) })
	}
	return box, err
}

func (s *Service) launch(ctx context.Context, key *keys.Key, v volume) error {
	old := s.Node.Client.Sandbox(v.helperName())
	switch info, _ := old.Get(ctx); info.GetState() {
	case cordonv1.SandboxState_SANDBOX_STATE_RUNNING, cordonv1.SandboxState_SANDBOX_STATE_STARTING:
		return nil
	case cordonv1.SandboxState_SANDBOX_STATE_ENDING:
		// It holds the name until it has gone.
		_, _ = old.Teardown(ctx)
	}
	base, err := s.Catalog.Resolve(ctx, key, template.Base)
	if err != nil {
		return err
	}
	// File calls take no lock, and replace a file whole.
	mount := v.mount(mountPoint)
	mount.Nolock = true
	_, err = s.Node.Client.Launch(ctx, &cordonv1.Spec{
		Name: v.helperName(), Labels: map[string]string{node.KeyLabel: key.Name},
		Image: base.Spec.GetImage(), FromSnapshot: base.Spec.GetFromSnapshot(), Volumes: []*cordonv1.VolumeMount{mount},
		Limits: &cordonv1.Limits{MemoryBytes: helperMemory}, Lifetime: &cordonv1.Lifetime{IdleTimeout: durationpb.New(helperIdle)},
	})
	return err
}

// resolve returns the helper's path for one in the volume, with no link in it but, unless follow is set, at its end.
// A link that leads out of the volume is refused: it would end in the helper's own files, where a write is lost.
func resolve(ctx context.Context, box *client.Sandbox, name string, follow bool) (string, error) {
	done, rest := mountPoint, strings.Split(path.Join("/", name), "/")
	for links := 0; len(rest) > 0; {
		next := path.Join(done, rest[0])
		if rest = rest[1:]; next != mountPoint && !strings.HasPrefix(next, mountPoint+"/") {
			return "", leadsOut(name)
		}
		if next == done || len(rest) == 0 && !follow {
			done = next
			continue
		}
		info, err := box.Lstat(ctx, next)
		if err != nil && !errors.Is(err, client.ErrPathNotFound) {
			return "", err
		}
		target := string(info.GetLinkTarget())
		if target == "" {
			done = next
			continue
		}
		if links++; links > maxLinks || path.IsAbs(target) {
			return "", leadsOut(name)
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	return done, nil
}

func leadsOut(name string) error {
	return web.Invalid("%.200q has a symbolic link that leads out of the volume, or round in a circle", name)
}
