package sandbox

import (
	"path"

	"github.com/cordon/cordon/internal/rootfs"
	"github.com/cordon/cordon/internal/spec"
)

type gitParts struct{}
type gitStore struct{}

func (m *Manager) openGitStore(string) error { return nil }

func (b *builder) planGit() error {
	if w := b.spec.Workspace; w.Source != "" && w.Git != spec.GitShared {
		b.plan(rootfs.Mount{Kind: rootfs.Mask, Target: path.Join(w.Target, ".git"), Field: spec.WorkspaceField + ".git"}, nil)
	}
	return nil
}
