package guard

import (
	"errors"
	"path"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fanevents"
	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/model/redact"
)

// maxPlainFiles bounds the files that are remembered as having no secret.
const maxPlainFiles = 1 << 16

// mayHoldSecrets reports whether the opens in a tree must be watched.
func (g *Guard) mayHoldSecrets(t *trees.Tree) bool { return t.Workspace || len(g.config.Hidden) > 0 }

// noteSecret records that a file may not be opened under any name.
func (g *Guard) noteSecret(stat *unix.Statx_t) {
	g.secretFiles[guardmsg.IDOf(stat)] = true
	if stat.Nlink > 1 && !g.secretsHaveLinks && g.opens != nil {
		// Drop the ignore marks: the file's other hard links may lie in directories whose opens are ignored.
		g.secretsHaveLinks = true
		_ = fanevents.Mark(g.opens, unix.FAN_MARK_FLUSH, 0, "")
	}
}

func (g *Guard) notePlain(stat *unix.Statx_t) {
	if len(g.plainFiles) >= maxPlainFiles {
		clear(g.plainFiles)
	}
	g.plainFiles[held.OriginOf(stat)] = true
}

func (g *Guard) isPlain(stat *unix.Statx_t) bool { return g.plainFiles[held.OriginOf(stat)] }

// coverKnownSecrets covers the secrets that are known at the launch. It runs before the first
// command.
func (g *Guard) coverKnownSecrets() error {
	if len(g.config.Hidden) > 0 {
		g.startReconciling()
	}
	for _, dir := range g.config.GitDirs {
		g.coverGitDir(dir)
	}
	for _, t := range g.config.Trees {
		if !t.Workspace || !g.config.HasSecrets {
			continue
		}
		entries, _ := fileops.ReadDir(t.Target) // Any that are missed are refused when they are opened.
		for _, listed := range entries {
			if !guardmsg.MayHoldKey(listed.Name()) {
				continue
			}
			if err := g.coverSecretsAt(t.Target + "/" + listed.Name()); err != nil {
				return err
			}
		}
	}
	return nil
}

// coverGitDir covers the files of a git directory that may hold a login. If one cannot be covered,
// mayOpen refuses it.
func (g *Guard) coverGitDir(dir string) {
	for _, name := range []string{"config", "config.worktree", "FETCH_HEAD", "logs/HEAD"} {
		_ = g.coverSecretsAt(dir + "/" + name)
	}
}

func (g *Guard) coverSecretsAt(name string) error {
	t := g.trees.Of(name)
	if t == nil {
		return nil
	}
	return fileops.InParent(name, func(dir int, base string) error { return g.reload(&place{tree: t, path: name, dir: dir, name: base}) })
}

// mayHoldKey reports whether a file, such as .env, may hold a secret that the supervisor knows.
func (g *Guard) mayHoldKey(t *trees.Tree, name string) bool {
	return g.config.HasSecrets && t.Workspace && fileops.Parent(name) == t.Target && guardmsg.MayHoldKey(path.Base(name))
}

// hasKey reports whether s, as the file at p, may show a secret that the supervisor knows. s may be nil.
func (g *Guard) hasKey(p *place, s *fileops.Handle) bool {
	if s == nil || !g.mayHoldKey(p.tree, p.path) {
		return false
	}
	text, err := s.Text()
	redacted, redactErr := g.view.Redact(text)
	return err != nil || redactErr != nil || redacted != text
}

// coverSecrets shows a copy without secrets in place of the host's file, if that has any.
func (g *Guard) coverSecrets(p *place) error {
	if fileops.Type(&p.host) != unix.S_IFREG || !p.tree.Workspace || g.overrides[p.path] != nil {
		return nil
	}
	if !g.mayHoldKey(p.tree, p.path) {
		// With no guard on its writes, a newer file may be the workload's own.
		isOwn := !p.tree.Guarded && p.host.Ctime.Sec*1e9+int64(p.host.Ctime.Nsec) > g.started.UnixNano()
		if isOwn || g.config.SharedGit || !g.mayHoldToken(p) {
			return nil
		}
	}
	if g.isPlain(&p.host) {
		return nil
	}
	p.override = nil
	return g.showRedacted(p)
}

// mayHoldToken reports whether a file is a git config, hook or log, which may hold a remote's login.
func (g *Guard) mayHoldToken(p *place) bool {
	role := p.gitRole()
	return role == trees.GitConfig || role == trees.GitHook || p.tree.IsGitLog(p.path)
}

// scrubGitLog replaces a git log on the host, which git is about to write, with its redacted copy.
// Nothing needs the logins in a log, and the write then need not be held.
func (g *Guard) scrubGitLog(p *place) error {
	e := p.override
	if e == nil || e.kind != kindRedacted || !p.tree.IsGitLog(p.path) {
		return nil
	}
	if err := g.reconcileRedacted(p); err != nil || g.overrides[p.path] == nil {
		return errors.Join(err, g.reload(p))
	}
	copied, err := fileops.OpenHandle(unix.AT_FDCWD, e.source)
	if err != nil {
		return err
	}
	defer copied.Close()
	if err := fileops.Install(p.dir, p.dir, p.name, copied.CopyTo); err != nil {
		return err
	}
	g.dropOverride(e)
	return g.reload(p)
}

// redact returns the text of the file at p without its secrets.
func (g *Guard) redact(p *place, text string) (string, error) {
	switch {
	case g.mayHoldKey(p.tree, p.path):
	case p.gitRole() == trees.GitConfig:
		return redact.GitConfig(text), nil
	default:
		return redact.URLs(text), nil
	}
	return g.view.Redact(text)
}

// showRedacted makes or renews the redacted copy of the host's file at p, or drops the copy if the
// file has no secret.
func (g *Guard) showRedacted(p *place) error {
	text, err := fileops.ReadText(p.dir, p.name)
	redacted := ""
	switch {
	case errors.Is(err, unix.EACCES):
		return nil
	case err == nil:
		redacted, err = g.redact(p, text)
	case errors.Is(err, unix.EFBIG) && !g.mayHoldKey(p.tree, p.path) && p.gitRole() != trees.GitConfig:
		// Show a large log or hook unredacted, since git needs all of it.
		text, err = "", nil
	case errors.Is(err, unix.EFBIG):
		// Too large to search, so it is shown as empty.
		text, err = "secret", nil
	}
	if err != nil {
		return err
	}
	if redacted == text {
		if g.notePlain(&p.host); p.override != nil {
			delete(g.secretFiles, guardmsg.IDOf(&p.host))
			return g.showHostFile(p.override)
		}
		return nil
	}
	g.noteSecret(&p.host)
	e, err := g.overrideFor(p)
	if err != nil {
		return err
	}
	g.copies++
	copied := guardmsg.OwnDir + "/copy-" + strconv.Itoa(g.copies)
	if err := (&fileops.Handle{Stat: p.host}).NewFileLike(fileops.WithText(redacted))(unix.AT_FDCWD, copied); err != nil {
		return err
	}
	e.dropContent()
	e.source, e.fileType, e.hasSecrets, e.origin = copied, unix.S_IFREG, true, held.OriginOf(&p.host)
	g.addOverride(p, e)
	return g.view.Show(e.path, e.source)
}

// reconcileRedacted brings a redacted copy up to date with the host's file.
func (g *Guard) reconcileRedacted(p *place) error {
	switch e := p.override; {
	case fileops.Type(&p.host) != unix.S_IFREG:
		return g.showHostFile(e)
	case e.source == "" || held.OriginOf(&p.host) != e.origin:
		return g.showRedacted(p)
	case !g.view.Shows(e.path, e.source):
		return g.view.Show(e.path, e.source)
	}
	return nil
}
