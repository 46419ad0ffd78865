package session

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// SecretsAgain reads the secrets of a stopped sandbox that came from this side: from the
// variables that they first came from, and for its git remotes, as at a launch.
func (s *Session) SecretsAgain(ctx context.Context, sandbox *cordonv1.Sandbox) (secrets map[string]*cordonv1.Secret, remotes []*cordonv1.HostSecret, err error) {
	if sandbox.GetState() != cordonv1.SandboxState_SANDBOX_STATE_STOPPED {
		return nil, nil, nil
	}
	spec, secrets := sandbox.GetSpec(), map[string]*cordonv1.Secret{}
	read := func(name string, was *cordonv1.Secret, variable string) {
		if _, wasValue := was.GetSource().(*cordonv1.Secret_Value); wasValue && err == nil && variable != "" {
			if secrets[name], err = client.SecretFromEnv(variable); err != nil {
				err = fmt.Errorf("the secret %s is never stored, and is read again from its variable: %w", name, err)
			}
		}
	}
	for _, r := range spec.GetRoutes() {
		read(r.GetName(), r.GetSecret(), r.GetSecret().GetValueFrom())
	}
	hadRemotes := len(spec.GetSecrets())
	spec.Secrets = slices.DeleteFunc(spec.Secrets, func(secret *cordonv1.HostSecret) bool { return secret.GetGit() != nil })
	for _, secret := range spec.GetSecrets() {
		if secret.GetLogin() == nil {
			read(secret.GetName(), secret.GetSecret(), cmp.Or(secret.GetSecret().GetValueFrom(), secret.GetVariable()))
		}
	}
	if others := len(spec.GetSecrets()); err == nil && others < hadRemotes {
		s.lendToRemotes(ctx, spec)
		remotes = spec.GetSecrets()[others:]
	}
	return secrets, remotes, err
}

// stop is Teardown for a sandbox that is kept.
func (s *Session) stop(ctx context.Context, sandbox *client.Sandbox) (*cordonv1.TeardownResponse, error) {
	stopped, err := sandbox.Stop(ctx)
	if ref := cmp.Or(stopped.GetSandbox().GetName(), sandbox.ID()); err == nil {
		s.Sayf("the sandbox is kept: go on with `%[1]s start %[2]s`, or delete it with `%[1]s teardown %[2]s`", s.Supctl(), ref)
	}
	return &cordonv1.TeardownResponse{Sandbox: stopped.GetSandbox(), Counters: stopped.GetCounters()}, err
}

// AddSnapshotImage gives a spec that starts from a snapshot that snapshot's image, as the supervisor
// will, for those who prepare the spec. It leaves errors to the launch.
func (s *Session) AddSnapshotImage(ctx context.Context, spec *cordonv1.Spec) {
	if spec.GetFromSnapshot() == "" || spec.GetImage().GetSource()+spec.GetImage().GetReference() != "" {
		return
	}
	snapshots, _ := s.Client.Snapshots(ctx, nil)
	for _, snapshot := range snapshots {
		if image := snapshot.GetImage(); snapshot.GetName() == spec.GetFromSnapshot() && image != "" && (snapshot.GetRoot() || !spec.GetImage().GetRoot()) {
			if spec.Image = (&cordonv1.Image{Reference: image, Root: snapshot.GetRoot()}); path.IsAbs(image) {
				spec.Image.Source, spec.Image.Reference = image, ""
			}
		}
	}
}

// OutsideDisk lists the places that a sandbox can write, other than its workspace, and that are not on its disk.
func OutsideDisk(spec *cordonv1.Spec) string {
	var places []string
	for _, v := range spec.GetVolumes() {
		if !v.GetReadOnly() {
			places = append(places, fmt.Sprintf("%s (the volume %s)", v.GetTarget(), v.GetName()))
		}
	}
	for _, m := range spec.GetMounts() {
		if m.GetWritable() {
			places = append(places, m.GetTarget())
		}
	}
	return strings.Join(places, ", ")
}
