package session

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// SecretsAgain reads the secrets of a stopped sandbox that came from this side: from the
// variables that they first came from, or that variables names for them, and for its git remotes, as at a launch.
func (s *Session) SecretsAgain(ctx context.Context, sandbox *cordonv1.Sandbox, variables map[string]string) (secrets map[string]*cordonv1.Secret, remotes []*cordonv1.HostSecret, err error) {
	if sandbox.GetState() != cordonv1.SandboxState_SANDBOX_STATE_STOPPED {
		return nil, nil, nil
	}
	// The supervisor refuses all but the owner, and another's spec must not choose what is read here.
	if info, err := s.Client.Info(ctx); err != nil || info.GetCallerUid() != sandbox.GetOwnerUid() {
		return nil, nil, err
	}
	spec, secrets := sandbox.GetSpec(), map[string]*cordonv1.Secret{}
	variables = maps.Collect(maps.All(variables))
	note := func(name string, was *cordonv1.Secret) {
		if _, wasValue := was.GetSource().(*cordonv1.Secret_Value); wasValue {
			variables[name] = cmp.Or(variables[name], was.GetValueFrom())
		}
	}
	for _, r := range spec.GetRoutes() {
		note(r.GetName(), r.GetSecret())
	}
	hadRemotes := len(spec.GetSecrets())
	spec.Secrets = slices.DeleteFunc(spec.Secrets, func(secret *cordonv1.HostSecret) bool { return secret.GetGit() != nil })
	for _, secret := range spec.GetSecrets() {
		if secret.GetLogin() == nil {
			note(secret.GetName(), secret.GetSecret())
		}
	}
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		if variables[name] == "" {
			return nil, nil, fmt.Errorf("the secret %s is never stored, and did not come from a variable; put it in one, and add --secret %[1]s=VARIABLE", name)
		} else if secrets[name], err = client.SecretFromEnv(variables[name]); err != nil {
			return nil, nil, fmt.Errorf("the secret %s is never stored, and is read again from its variable: %w", name, err)
		}
	}
	if others := len(spec.GetSecrets()); others < hadRemotes {
		s.lendToRemotes(ctx, spec)
		remotes = spec.GetSecrets()[others:]
	}
	return secrets, remotes, err
}

// stop is Teardown for a sandbox that is kept.
func (s *Session) stop(ctx context.Context, sandbox *client.Sandbox) (*cordonv1.TeardownResponse, error) {
	// What was left running ends with the run, under either kernel.
	stopped, err := sandbox.StopWith(ctx, &cordonv1.StopSandboxRequest{FilesOnly: true})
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
