package routes

import (
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// PlaceLogins adds the copies of the logins' files to the home directory. It refuses a login in
// a directory that the sandbox can read, where each save would show the new tokens for a moment.
func (o Opened) PlaceLogins(root *backend.Plan, sp *spec.Spec, grants plan.Grants, canRead func(onHost string) bool) error {
	for _, r := range o.Routes {
		if r.Login == nil || r.Login.File == "" {
			continue
		}
		if dir := path.Dir(r.Login.File); canRead(dir) {
			return errdefs.New(errdefs.InvalidArgument, "spec.secrets", "the sandbox can read %s, where the login %s is saved; hide that directory, or keep the login elsewhere", dir, r.Name)
		}
		if slices.ContainsFunc(grants, func(g plan.Grant) bool { return g.RealPath == r.Login.File }) {
			return errdefs.New(errdefs.InvalidArgument, "spec.secrets", "the sandbox can read %s, which is mounted; give the login %s a copy instead", r.Login.File, r.Name)
		}
	}
	for name, text := range o.LoginCopies {
		if root.Account.HomeFiles == nil {
			root.Account.HomeFiles = map[string]string{}
		}
		root.Account.HomeFiles[strings.TrimPrefix(name, "~/")] = text
		// A volume or the layers may have a copy from before, whose placeholders are of no use.
		target := path.Join(root.Account.Home, strings.TrimPrefix(name, "~/"))
		if sp.HasDisk() || sp.FromSnapshot != "" || slices.ContainsFunc(sp.Volumes, func(v spec.VolumeMount) bool { return spec.Within(v.Target, target) }) {
			root.Mounts = append(root.Mounts, backend.Mount{Mount: rootplan.Mount{Kind: rootplan.HomeFile, Target: target, Writable: true, Field: "spec.secrets"}})
		}
	}
	return nil
}
