package specflag

import (
	"context"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/session"
)

// ApplyProfiles adds the named profiles to a spec that came from no command line, as --profile would.
func ApplyProfiles(ctx context.Context, sess *session.Session, spec *cordonv1.Spec, names []string) error {
	_, err := (&Flags{sess: sess}).ApplyProfiles(ctx, spec, names, nil)
	return err
}
