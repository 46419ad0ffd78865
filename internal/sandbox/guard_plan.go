package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/fanotify"
	"github.com/cordon/cordon/internal/child/cow"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/model/redact"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
)

// planTrees is the launch step that tells the guard which of the host's directories it
// looks after, and finds each name under which a hidden file would show.
func (b *builder) planTrees() error {
	g := &b.guard
	for _, grant := range b.grants {
		if !grant.info.IsDir() {
			continue
		}
		source, err := caller.RealPath(grant.source)
		if err != nil {
			return err
		}
		directory, err := cow.Identify(grant.source)
		if err != nil {
			return err
		}
		isWorkspace := grant.Field == spec.WorkspaceField
		isCovered := slices.ContainsFunc(b.spec.Hide, func(hidden string) bool { return spec.Within(hidden, grant.Target) })
		g.Trees = append(g.Trees, guardedTree{Named: grant.Source, Directory: directory, Tree: guardmsg.Tree{
			Source: source, Target: grant.Target, Workspace: isWorkspace && !isCovered,
			Guarded: grant.Writable && !b.spec.Unguarded && !isCovered && (!isWorkspace || !b.spec.Workspace.CopyOnWrite),
		}})
	}
	g.Hold = slices.Concat(b.cfg.Guard.Hold, b.spec.Hold)
	g.Hidden = slices.Clone(b.spec.Hide)
	for _, hidden := range b.spec.Hide {
		if onHost := b.hostPathOf(hidden); onHost != "" {
			b.hideWithBackups(onHost)
		}
	}
	for _, file := range b.secretFiles {
		b.hideWithBackups(file)
	}
	return nil
}

// flaggedPatterns returns the patterns that are added to the list, for the diff of a
// workspace. A path on the host becomes a pattern too.
func (b *builder) flaggedPatterns(workspace openGrant) (patterns []string) {
	top, _ := caller.RealPath(workspace.source) // Without it, no path is flagged.
	for _, pattern := range slices.Concat(b.cfg.Guard.Hold, b.spec.Hold) {
		if name, ok := strings.CutPrefix(path.Clean(pattern), top+"/"); ok && top != "" {
			pattern = obeyed.Literal(name)
		}
		patterns = append(patterns, pattern)
	}
	return patterns
}

// hostPathOf returns the real path on the host of a path inside, or "" if it has none.
func (b *builder) hostPathOf(inside string) string {
	var best spec.Grant
	for _, place := range b.spec.Places() {
		if spec.Within(place.Target, inside) && len(place.Target) > len(best.Target) {
			best = place
		}
	}
	for _, grant := range b.grants {
		if source, err := caller.RealPath(grant.source); err == nil && grant.Field == best.Field {
			return spec.Rebase(inside, grant.Target, source)
		}
	}
	if best.Target == "" && b.showsItself(inside) {
		return inside
	}
	return ""
}

// showsItself reports whether a host path is at that same path inside, unless a mount covers it.
func (s *Sandbox) showsItself(onHost string) bool {
	isPrivate := slices.ContainsFunc([]string{"/tmp", "/var/tmp", "/run", "/dev", "/proc", "/sys"}, func(dir string) bool { return spec.Within(dir, onHost) })
	return s.spec.Image == nil && spec.InSystemDirs(onHost) || s.spec.FullFilesystem && !isPrivate
}

// namesInside returns each path at which the sandbox sees a real path of the host's.
func (b *builder) namesInside(onHost string) (names []string) {
	candidates := []string{onHost}
	for _, grant := range b.grants {
		if source, err := caller.RealPath(grant.source); err == nil && spec.Within(source, onHost) {
			candidates = append(candidates, spec.Rebase(onHost, source, grant.Target))
		}
	}
	for _, name := range candidates {
		isScratch := slices.ContainsFunc(b.spec.Tmpfs, func(t spec.Tmpfs) bool { return spec.Within(t.Target, name) })
		if !isScratch && b.hostPathOf(name) == onHost && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// hideWithBackups hides a path, and the copies that editors and people leave beside a file.
func (b *builder) hideWithBackups(onHost string) {
	if !b.hideEverywhere(onHost, false) {
		return
	}
	dir, name := path.Split(onHost)
	for _, backup := range []string{name + "~", name + ".bak", name + ".orig", name + ".save", "#" + name + "#", "." + strings.TrimPrefix(name, ".") + ".swp"} {
		b.hideEverywhere(dir+backup, true)
	}
}

// hideEverywhere reports whether the path is that of a regular file. With onlyFile, it leaves anything else alone.
func (b *builder) hideEverywhere(onHost string, onlyFile bool) bool {
	g := &b.guard
	var stat unix.Statx_t
	// What the caller cannot open, the launch does not show either.
	err := b.owner.WithOpener(nil, func(opener *caller.Opener) error {
		file, _, err := opener.Open(onHost)
		if err != nil {
			return err
		}
		defer file.Close()
		if resolved, err := caller.RealPath(file); err != nil || onlyFile && resolved != onHost {
			return errors.Join(err, unix.ELOOP)
		}
		return unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat)
	})
	isFile := stat.Mode&unix.S_IFMT == unix.S_IFREG
	if err != nil || onlyFile && !isFile {
		return false
	}
	if isFile {
		b.guardConfig.HiddenFiles = append(b.guardConfig.HiddenFiles, guardmsg.IDOf(&stat))
		b.guardConfig.Linked = b.guardConfig.Linked || stat.Nlink > 1
	}
	for _, name := range b.namesInside(onHost) {
		// The sandbox's own git directory stands in for the host's.
		isReplaced := b.spec.Workspace.Git != spec.GitShared && spec.Within(path.Join(b.spec.Workspace.Target, ".git"), name)
		if !isReplaced && !slices.ContainsFunc(g.Hidden, func(hidden string) bool { return spec.Within(hidden, name) }) {
			g.Hidden = append(g.Hidden, name)
		}
	}
	return isFile
}

// redactedNames returns the files at the top of the workspace that hold a route's secret.
func (b *builder) redactedNames() (names []string) {
	if len(b.routes) == 0 || b.spec.Workspace.Source == "" {
		return nil
	}
	for _, name := range []string{".env", ".env.local", ".envrc", ".npmrc"} {
		text, _, err := b.readAs(b.cfg, b.owner, path.Join(b.spec.Workspace.Source, name), guardmsg.MaxText)
		if err == nil && withoutSecrets(string(text), b.routes) != string(text) {
			names = append(names, name)
		}
	}
	return names
}

// addGuard completes init's set-up with the guard's, and starts to serve it.
func (b *builder) addGuard(setup *initmsg.Setup) error {
	g, config := &b.guard, &b.guardConfig
	for _, t := range g.Trees {
		config.Trees = append(config.Trees, t.Tree)
	}
	if len(g.Hidden) == 0 && !slices.ContainsFunc(config.Trees, func(t guardmsg.Tree) bool { return t.Guarded || t.Workspace }) {
		return nil
	}
	config.Root, config.SharedGit = b.image.root != nil, b.spec.Workspace.Git == spec.GitShared
	config.HasSecrets = slices.ContainsFunc(b.spec.Routes, func(r spec.Route) bool { return r.Secret.Operator == "" })
	config.Hidden, config.Protected = g.Hidden, b.spec.Protect
	for _, m := range b.root.Mounts {
		if m.Kind != rootplan.Protect && m.Kind != rootplan.Hide && m.Kind != rootplan.Link && m.Kind != rootplan.Private {
			config.Others = append(config.Others, m.Target)
		}
	}
	for _, pattern := range g.Hold {
		if path.IsAbs(pattern) {
			config.Paths = append(config.Paths, b.namesInside(path.Clean(pattern))...)
		} else {
			config.Patterns = append(config.Patterns, pattern)
		}
	}
	conn, peer, err := ipc.Pair(guardLimits())
	if err != nil {
		return err
	}
	g.conn = conn
	b.undo.push("settle the held files", b.stopGuard)
	config.Supervisor = b.forInit.Add(peer)
	if g.opens, err = fanotify.NewGroup(); err == nil {
		var fd int
		if fd, err = unix.FcntlInt(g.opens.Fd(), unix.F_DUPFD_CLOEXEC, 0); err != nil {
			return err
		}
		config.Fanotify, g.Watches = b.forInit.Add(os.NewFile(uintptr(fd), "fanotify")), true
	} else {
		b.notice(fmt.Sprintf("this host cannot watch which files are opened (%v), so credentials in nested repositories may be readable, "+
			"and so may a hidden file for a moment after the host replaces it", err))
	}
	setup.Guard, setup.Filter, setup.GuardFilter = config, b.manager.filters.guardInit, b.manager.filters.guard
	if config.Root {
		setup.Filter = b.manager.filters.rootGuardInit
	}
	g.serving.Go(func() { b.serveGuard(0) })
	return nil
}

// cannotGuard is the error of a launch on a host that gives the guard no listener.
func cannotGuard(err error) error {
	return errdefs.New(errdefs.HostUnsupported, "spec.unguarded",
		"this host cannot guard a writable directory: %w; review the changes with --cow, or for a throwaway checkout use --unguarded", err)
}

// withoutSecrets puts a placeholder in place of each of the caller's own secrets. The
// operator's are left, or a caller could have guesses at them checked.
func withoutSecrets(text string, routes []route.Route) string {
	for _, r := range routes {
		for _, secret := range r.Spellings() {
			if !r.Operator && route.Holds(text, secret) {
				text = strings.ReplaceAll(text, secret, redact.Placeholder)
			}
		}
	}
	return text
}
