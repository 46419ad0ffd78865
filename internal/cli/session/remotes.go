package session

import (
	"context"
	"os"
	"slices"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/profile"
	"github.com/cordon/cordon/internal/cli/remotes"
)

// lendToRemotes adds to a spec the secrets for those of its workspace's git remotes that it may reach.
func (s *Session) lendToRemotes(ctx context.Context, spec *cordonv1.Spec) {
	reach, pushes := remotes.ReachOf(spec), len(spec.GetNetwork().GetGitPush()) > 0
	if reach.Any || len(reach.Rules) > 0 {
		secrets, notices := remotes.Secrets(ctx, profile.Env(spec), spec, reach, pushes)
		spec.Secrets = append(spec.Secrets, secrets...)
		s.SayAll(notices)
	}
	for _, secret := range spec.GetSecrets() {
		pushes = pushes && secret.GetGit() == nil
	}
	if pushes {
		s.SayAll([]string{"--git-push has no effect yet: the host of no https or ssh remote of the workspace is allowed"})
	}
}

// UpdatePolicy changes a sandbox's rules, and shows the notices. The git remotes that the change
// lets the user's own sandbox reach get the user's credentials, as at a launch.
func (s *Session) UpdatePolicy(ctx context.Context, id string, change *cordonv1.UpdatePolicyRequest) error {
	sandbox := s.Client.Sandbox(id)
	var notices []string
	if len(change.GetAllow())+len(change.GetGitPush()) > 0 {
		info, err := sandbox.Get(ctx)
		if err != nil {
			return err
		}
		if spec := info.GetSpec(); int(info.GetOwnerUid()) == os.Getuid() {
			reach := remotes.Reach{Rules: change.GetAllow()}
			if len(change.GetGitPush()) > 0 {
				reach.Any = remotes.ReachOf(spec).Any
				for _, rule := range info.GetPolicy().GetAllow() {
					reach.Rules = append(reach.Rules, rule.GetRule())
				}
			}
			var secrets []*cordonv1.HostSecret
			// A remote that has a credential gets it afresh.
			spec.Secrets = slices.DeleteFunc(spec.Secrets, func(s *cordonv1.HostSecret) bool { return s.GetGit() != nil })
			secrets, notices = remotes.Secrets(ctx, profile.Env(spec), spec, reach, len(change.GetGitPush())+len(spec.GetNetwork().GetGitPush()) > 0)
			change.Secrets = append(change.Secrets, secrets...)
		}
	}
	resp, err := sandbox.UpdatePolicy(ctx, change)
	if err == nil {
		s.SayAll(append(notices, resp.GetNotices()...))
	}
	return err
}
