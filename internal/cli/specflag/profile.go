package specflag

import (
	"context"

	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/profile"
)

// ApplyProfiles adds the named profiles to spec, and the agent's unless that is nil. It shows their notices.
func (f *Flags) ApplyProfiles(ctx context.Context, spec *cordonv1.Spec, names []string, agent *profile.Agent) (profile.Applied, error) {
	if len(names) == 0 && agent == nil {
		return profile.Applied{}, nil
	}
	f.sess.AddSnapshotImage(ctx, spec)
	applied, err := profile.Apply(ctx, spec, names, agent, mergeSecret)
	f.sess.SayAll(applied.Notices)
	f.quiet = applied.Quiet
	return applied, err
}

// Quiet returns the rules for the refusals that the applied profiles call not worth a word.
func (f *Flags) Quiet() []string { return f.quiet }

// CompleteProfiles returns a shell completion that offers the profiles' names, and more.
func CompleteProfiles(more ...string) cobra.CompletionFunc {
	return func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
		catalog, err := profile.NewCatalog(profile.Env(nil))
		if err != nil {
			return nil, cobra.ShellCompDirectiveError
		}
		return append(catalog.Names(), more...), cobra.ShellCompDirectiveNoFileComp
	}
}
