package plan

import (
	"slices"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
)

// PlaceVolumes expands the "~" in the volumes' targets, which changes the spec. Where a profile
// has moved HOME and a volume is there, the account's home follows, so that there is only one.
func (r Request) PlaceVolumes(account *rootplan.Account) error {
	if len(r.Spec.Volumes) == 0 {
		return nil
	}
	err := r.Spec.ExpandHome(account.Home)
	if r.Spec.Env["HOME"] == otherHome && slices.ContainsFunc(r.Spec.Volumes, func(v spec.VolumeMount) bool { return v.Target == otherHome }) {
		account.Home = otherHome
	}
	return err
}
