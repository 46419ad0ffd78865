package agent

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/home"
	"github.com/cordon/cordon/internal/cli/profile"
	"github.com/cordon/cordon/internal/cli/project"
)

// addVolumes makes the home and the caches last. A directory that the user has put something else at is left to that.
func (j *job) addVolumes(dirs map[string]string) {
	s := j.plan.Spec
	// A private supervisor keeps nothing.
	if standalone, _ := j.cmd.Flags().GetBool("standalone"); standalone {
		return
	}
	added := map[string]*cordonv1.VolumeMount{}
	for _, kind := range slices.Sorted(maps.Keys(dirs)) {
		target := dirs[kind]
		if slices.ContainsFunc(s.GetVolumes(), func(v *cordonv1.VolumeMount) bool {
			return v.GetTarget() == target || v.GetTarget() == "~" && kind == profile.HomeVolume
		}) ||
			slices.ContainsFunc(s.GetTmpfs(), func(t *cordonv1.Tmpfs) bool { return t.GetTarget() == target }) ||
			slices.ContainsFunc(s.GetMounts(), func(m *cordonv1.Mount) bool { return m.GetTarget() == target }) {
			continue
		}
		volume := &cordonv1.VolumeMount{Name: j.volumeName(kind, 1), Target: target, Labels: j.labels()}
		if kind != profile.HomeVolume {
			delete(volume.Labels, project.AgentLabel)
		}
		s.Volumes, added[kind] = append(s.Volumes, volume), volume
	}
	j.avoidBusyVolumes(added)
}

// volumeName returns the name of the project's nth volume of a kind. A home's ends in the profile's name, or in a sum of it if that does not fit.
func (j *job) volumeName(kind string, n int) string {
	const longest = 24
	var number string
	if n > 1 {
		number = strconv.Itoa(n)
	}
	name := j.project.Key() + "." + kind + number
	switch {
	case kind != profile.HomeVolume:
		return name
	case len(number+j.profile) > longest || strings.Contains(j.profile, "+"):
		return fmt.Sprintf("%s.%.12x", name, sha256.Sum256([]byte(j.profile)))
	}
	return name + "." + j.profile
}

// avoidBusyVolumes has a run that may not share its volumes, as under gVisor, take the project's next free ones.
func (j *job) avoidBusyVolumes(byKind map[string]*cordonv1.VolumeMount) {
	// Runs that start together may choose the same ones again.
	triesLeft := 8
	j.plan.Retry = func(ctx context.Context, err error) bool {
		if triesLeft--; triesLeft < 0 || !errors.Is(err, client.ErrVolumeInUse) {
			return false
		}
		all, err := j.sess.Client.Volumes(ctx, &cordonv1.ListVolumesRequest{})
		busy := map[string]bool{}
		for _, v := range all {
			busy[v.GetName()] = len(v.GetSandboxes()) > 0
		}
		for kind, volume := range byKind {
			n := 1
			for busy[j.volumeName(kind, n)] {
				n++
			}
			volume.Name = j.volumeName(kind, n)
		}
		return err == nil
	}
	j.onLaunched(func(context.Context, *client.Sandbox) error {
		if volume := byKind[profile.HomeVolume]; volume != nil && volume.GetName() != j.volumeName(profile.HomeVolume, 1) {
			j.sess.SayAll([]string{"another run has the agent's home, which gVisor cannot share; this one keeps its sessions and settings in the volume " + volume.GetName()})
		}
		return nil
	})
}

// fillHome has the home brought up to date before the program starts.
func (j *job) fillHome(content home.Content) {
	// The user's files are read while the sandbox is launched.
	filler := sync.OnceValue(func() *home.Filler { return home.NewFiller(content) })
	go filler()
	j.onLaunched(func(ctx context.Context, sandbox *client.Sandbox) error {
		notices, err := filler().Fill(ctx, home.SandboxFiles(sandbox))
		j.sess.SayAll(notices)
		return err
	})
}
