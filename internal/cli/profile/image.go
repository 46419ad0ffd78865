package profile

import (
	"context"
	"errors"
	"path/filepath"
	"slices"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/toolchain"
	"github.com/cordon/cordon/internal/cli/userenv"
)

// hostDir is where the host's programs are mounted in an image.
const hostDir = toolchain.Dir + "/host"

// hasImage reports whether the sandbox has an image. Its toolchains are then the image's.
func (a *applier) hasImage() bool {
	return a.spec.GetImage().GetSource() != "" || a.spec.GetImage().GetReference() != ""
}

// bringIntoImage adds the user's copy of a profile's agent, if there is one. It comes last on
// the PATH, so it serves only an image that has none.
func (a *applier) bringIntoImage(ctx context.Context, p *Profile) error {
	if p.Binary == "" || userenv.IsShell(p.Binary) {
		return nil
	}
	program, err := a.env.Find(ctx, p.Binary)
	if errors.Is(err, userenv.ErrNotInstalled) {
		return nil
	}
	if err == nil {
		a.launchers[p.Binary], err = a.brought.Launcher(ctx, p.Binary, program)
	}
	for _, name := range p.Beside {
		a.brought.ShowBeside(p.Binary, name)
	}
	return err
}

// mountIntoImage mounts what bringIntoImage has added.
func (a *applier) mountIntoImage() error {
	if len(a.launchers) == 0 {
		return nil
	}
	for _, part := range a.brought.Paths {
		a.spec.Mounts = append(a.spec.Mounts, &cordonv1.Mount{Source: part, Target: hostDir + part})
	}
	a.hideSensitive(a.brought)
	// The supervisor adds binDir to the image's own PATH, which is not known here.
	if path := a.spec.Env["PATH"]; path != "" && !slices.Contains(filepath.SplitList(path), binDir) {
		a.spec.Env["PATH"] += ":" + binDir
	}
	scripts, err := a.store.scripts(a.launchers)
	a.mount(scripts, binDir)
	return err
}
