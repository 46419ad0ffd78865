package specflag

import (
	"context"

	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/profile"
)

// applyProfiles adds the named profiles to spec, and shows their notices.
func (f *Flags) applyProfiles(ctx context.Context, spec *cordonv1.Spec, names []string) error {
	if len(names) == 0 {
		return nil
	}
	applied, err := profile.Apply(ctx, profile.Env(spec), spec, names, mergeSecret)
	f.sess.SayAll(applied.Notices)
	return err
}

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
