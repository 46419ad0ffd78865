package agent

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/command/run"
	"github.com/cordon/cordon/internal/cli/profile"
	"github.com/cordon/cordon/internal/cli/project"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/spec"
)

// maxLabelBytes is the API's limit on a label's value.
const maxLabelBytes = 256

const startGCPercent = 800

// job is one run of an agent.
type job struct {
	sess *session.Session
	cmd  *cobra.Command
	// flags is nil while the job is only located.
	flags *specflag.Flags
	// profile names the agent, and args are its program's arguments.
	profile string
	args    []string

	// project decides the settings, the home and the caches.
	project project.Project
	// workspace is the directory that the agent edits: the project's, unless an extension has chosen another.
	workspace string
	// worktree is the value of --worktree.
	worktree string
	// savedCovers are the paths that the project's settings hide or protect.
	savedCovers []string
	plan        run.Plan
	// launched is set once the sandbox exists.
	launched bool
}

// locate finds the project and the workspace.
func (j *job) locate(extensions []extension) (err error) {
	named, err := specflag.Workspace(j.cmd)
	if err != nil {
		return err
	}
	if named != "" {
		j.project, err = project.At(named)
	} else {
		j.project, err = project.Around(".")
	}
	if err == nil && userenv.New(os.Environ()).HoldsHome(j.project.Root) {
		return fmt.Errorf("an agent cannot work in %s, which would give it your whole home directory; start it in a project's directory", j.project.Root)
	}
	j.workspace = j.project.Root
	for _, e := range extensions {
		if err == nil && e.locate != nil {
			err = e.locate(j)
		}
	}
	return err
}

// prepare fills in the plan.
func (j *job) prepare(ctx context.Context, extensions []extension) error {
	// A start makes a few megabytes of garbage, which is not worth collecting while the user waits.
	usual := debug.SetGCPercent(startGCPercent)
	time.AfterFunc(time.Second, func() { debug.SetGCPercent(usual) })
	settings, err := j.settings()
	if err != nil {
		return err
	}
	j.savedCovers = slices.Concat(settings.Spec.GetHide(), settings.Spec.GetProtect())
	if settings, err = j.flags.Over(settings); err != nil {
		return err
	}
	if source := settings.Spec.GetWorkspace().GetSource(); source != "" {
		if named, err := project.At(source); err != nil || named != j.project {
			return fmt.Errorf("a spec file has the workspace %s, but the project is %s; leave workspace.source out, or give --workspace", source, j.project.Root)
		}
	}
	j.plan.Spec, j.plan.Remember = settings.Spec, j.project.Allow
	j.addDefaults()
	j.onLaunched(func(context.Context, *client.Sandbox) error {
		j.launched = true
		return nil
	})
	for _, e := range extensions {
		if e.prepare != nil {
			if err := e.prepare(ctx, j); err != nil {
				return err
			}
		}
	}
	applied, err := j.flags.ApplyProfiles(ctx, j.plan.Spec, settings.Profiles, &profile.Agent{Name: j.profile, Project: j.project.Root})
	if err != nil {
		return err
	}
	j.plan.Spec.Workspace.Git = cmp.Or(j.plan.Spec.Workspace.Git, cordonv1.GitMode_GIT_MODE_SYNC)
	j.addVolumes(applied.Volumes)
	j.fillHome(applied.Home)
	j.plan.Quiet = applied.Quiet
	j.plan.Argv, j.plan.Dir = append([]string{applied.Program}, j.args...), j.startDir()
	return nil
}

// addDefaults sets what the settings and the flags have left open.
func (j *job) addDefaults() {
	s := j.plan.Spec
	s.Workspace, s.Network = cmp.Or(s.Workspace, &cordonv1.Workspace{}), cmp.Or(s.Network, &cordonv1.Network{})
	s.Workspace.Source = j.workspace
	specflag.ImplyCopyOnWrite(s)
	s.Network.Mode = cmp.Or(s.Network.Mode, cordonv1.NetworkMode_NETWORK_MODE_ALLOWLIST)
	// Some agents' web tools refuse a stand-in address as private.
	s.Network.RealAddresses = s.Network.RealAddresses || s.Network.Mode != cordonv1.NetworkMode_NETWORK_MODE_NONE
	// The workload must not choose the settings of its next run.
	s.Hold = append(s.Hold, filepath.Join(j.workspace, project.SharedFile))
	if s.Labels == nil {
		s.Labels = map[string]string{}
	}
	maps.Copy(s.Labels, j.labels())
}

// labels names the agent, and the project if its path fits in a label.
func (j *job) labels() map[string]string {
	labels := map[string]string{project.AgentLabel: j.profile}
	if root := j.project.Root; len(root) <= maxLabelBytes && utf8.ValidString(root) && !strings.ContainsFunc(root, unicode.IsControl) {
		labels[project.Label] = root
	}
	return labels
}

// startDir returns the place in the workspace that the current directory has in the project, or ""
// if there is none.
func (j *job) startDir() string {
	here, err := project.At(".")
	if err != nil {
		return ""
	}
	top := j.project.Root
	if spec.Within(j.workspace, here.Root) {
		top = j.workspace
	}
	relative, err := filepath.Rel(top, here.Root)
	if err != nil || relative == "." || !filepath.IsLocal(relative) {
		return ""
	}
	if info, err := os.Stat(filepath.Join(j.workspace, relative)); err != nil || !info.IsDir() {
		return ""
	}
	return relative
}
