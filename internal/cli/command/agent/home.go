package agent

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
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
	for _, kind := range slices.Sorted(maps.Keys(dirs)) {
		target := dirs[kind]
		if slices.ContainsFunc(s.GetVolumes(), func(v *cordonv1.VolumeMount) bool {
			return v.GetTarget() == target || v.GetTarget() == "~" && kind == profile.HomeVolume
		}) ||
			slices.ContainsFunc(s.GetTmpfs(), func(t *cordonv1.Tmpfs) bool { return t.GetTarget() == target }) ||
			slices.ContainsFunc(s.GetMounts(), func(m *cordonv1.Mount) bool { return m.GetTarget() == target }) {
			continue
		}
		volume := &cordonv1.VolumeMount{Name: j.project.Key() + "." + kind, Target: target, Labels: j.labels()}
		if kind == profile.HomeVolume {
			volume.Name += "." + volumeSuffix(j.profile)
		} else {
			delete(volume.Labels, project.AgentLabel)
		}
		s.Volumes = append(s.Volumes, volume)
	}
}

// volumeSuffix returns a profile's name, or a sum of it if it does not fit in a volume's.
func volumeSuffix(name string) string {
	const longest = 24
	if len(name) > longest || strings.Contains(name, "+") {
		return fmt.Sprintf("%.12x", sha256.Sum256([]byte(name)))
	}
	return name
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
