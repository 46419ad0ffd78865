package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/project"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/trust"
)

// settings returns the project's shared settings, with the user's own for it on top.
func (j *job) settings() (specfile.File, error) {
	settings, err := j.sharedSettings()
	if err != nil {
		return settings, err
	}
	path, err := j.project.OwnFile()
	if err != nil {
		return settings, nil //nolint:nilerr // Nothing can have been saved there.
	}
	own, err := specfile.LoadFile(path)
	if err == nil {
		settings.Add(own)
	} else if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, specfile.ErrEmpty) {
		return settings, err
	}
	return settings, nil
}

// sharedSettings reads the spec file at the top of the project. Until the user has trusted it, only
// its restrictions count.
func (j *job) sharedSettings() (specfile.File, error) {
	none, path := specfile.File{Spec: &cordonv1.Spec{}}, filepath.Join(j.project.Root, project.SharedFile)
	switch info, err := os.Stat(path); {
	case errors.Is(err, fs.ErrNotExist):
		return none, nil
	case err == nil && !info.Mode().IsRegular():
		return none, fmt.Errorf("%s is not a regular file", path)
	}
	file, err := specfile.LoadFile(path)
	if errors.Is(err, specfile.ErrEmpty) {
		return none, nil
	} else if err != nil {
		return none, err
	}
	request, restrictions := trust.ExamineUnnamed(path, file), specfile.File{Spec: restrictionsOf(file.Spec)}
	if slices.Equal(request.Asks, trust.ExamineUnnamed(path, restrictions).Asks) {
		return restrictions, nil
	}
	if err := j.flags.Consent(path, request); err != nil {
		j.sess.Sayf("%v", err)
		j.sess.Sayf("going on with only its restrictions")
		return restrictions, nil
	}
	return file, nil
}

// restrictionsOf returns the parts of a spec that can only take something from the workload.
func restrictionsOf(s *cordonv1.Spec) *cordonv1.Spec {
	w, n := s.GetWorkspace(), s.GetNetwork()
	kept := &cordonv1.Spec{
		Hide: s.GetHide(), Protect: s.GetProtect(), Hold: s.GetHold(), Limits: lowerLimits(s.GetLimits()),
		Workspace: &cordonv1.Workspace{ReadOnly: w.GetReadOnly(), CopyOnWrite: w.GetCopyOnWrite(), HideOptional: w.GetHideOptional()},
		Network:   &cordonv1.Network{Deny: n.GetDeny(), MaxSendBytes: n.GetMaxSendBytes(), MaxSendBytesPerHost: n.GetMaxSendBytesPerHost()},
	}
	if n.GetMode() == cordonv1.NetworkMode_NETWORK_MODE_NONE {
		kept.Network.Mode = n.GetMode()
	}
	if w.GetGit() != cordonv1.GitMode_GIT_MODE_SHARED {
		kept.Workspace.Git = w.GetGit()
	}
	return kept
}

// lowerLimits returns the limits that do not exceed a supervisor's usual defaults: half of the host's memory, and 4,096 processes.
func lowerLimits(limits *cordonv1.Limits) *cordonv1.Limits {
	const usualPids = 4096
	kept := &cordonv1.Limits{Cpus: limits.GetCpus()}
	var host unix.Sysinfo_t
	if unix.Sysinfo(&host) == nil && limits.GetMemoryBytes() <= host.Totalram*uint64(host.Unit)/2 {
		kept.MemoryBytes = limits.GetMemoryBytes()
	}
	if limits.GetPids() <= usualPids {
		kept.Pids = limits.GetPids()
	}
	return kept
}
