package guard

import (
	"errors"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/model/redact"
)

// maxPlainFiles bounds the files that are remembered as having no secret.
const maxPlainFiles = 1 << 16

// clockTick is the most by which the times of files lag.
const clockTick = 10 * time.Millisecond

// holdsSecrets reports whether the opens in a tree must be watched.
func (g *Guard) holdsSecrets(t *tree) bool { return t.Workspace || len(g.config.Hidden) > 0 }

func (g *Guard) isHidden(name string) bool {
	return slices.ContainsFunc(g.config.Hidden, func(hidden string) bool { return within(hidden, name) })
}

// isDraftOfHidden reports whether a file may be the next or the last version of a hidden
// one, which the host's editor has made since the launch.
func (g *Guard) isDraftOfHidden(name string, stat *unix.Statx_t) bool {
	id := guardmsg.IDOf(stat)
	return g.isNamedAsDraft(name) && !g.ownDrafts[id] && (id.Birth == 0 || id.Birth >= g.started.Add(-clockTick).UnixNano())
}

// noteDraft keeps a file that the workload has given such a name readable.
func (g *Guard) noteDraft(p *place) {
	if !g.isNamedAsDraft(p.path) || len(g.ownDrafts) >= maxPlainFiles {
		return
	}
	if stat, err := statAt(p.dir, p.name); err == nil {
		g.ownDrafts[guardmsg.IDOf(&stat)] = true
	}
}

func (g *Guard) isNamedAsDraft(name string) bool {
	dir, base := split(name)
	for _, hidden := range g.config.Hidden {
		hiddenDir, hiddenBase := split(hidden)
		before, after, found := strings.Cut(base, hiddenBase)
		if dir != hiddenDir || !found || strings.Trim(before, ".#") != "" {
			continue
		}
		if slices.ContainsFunc([]string{"~", "[#]", ".sw?", ".tmp", ".tmp[^a-z]*", ".new", ".bak", ".orig", ".save*", ".kate-swp", "___jb_*"}, func(ending string) bool {
			matched, _ := path.Match(ending, after) // The patterns are well formed.
			return matched
		}) {
			return true
		}
	}
	return false
}

// coverHidden covers each hidden path whose file the host has replaced.
func (g *Guard) coverHidden() {
	for _, name := range g.config.Hidden {
		host, err := statAt(unix.AT_FDCWD, name)
		if err != nil || host.Mode == 0 || isMountRoot(&host) {
			continue
		}
		empty := guardmsg.OwnDir + "/empty-file"
		if typeOf(&host) == unix.S_IFDIR {
			empty = guardmsg.OwnDir + "/empty-dir"
			_ = unix.Mkdir(empty, 0o555) // It may exist, and show fails if it does not.
		} else {
			_ = makeFile(0o444, withText(""))(unix.AT_FDCWD, empty)
			g.noteSecret(&host)
		}
		if !g.isShown(name, empty) {
			// Until this works, opening the file is refused.
			_ = g.show(name, empty)
		}
	}
}

// noteSecret has a file refused under any name.
func (g *Guard) noteSecret(stat *unix.Statx_t) {
	g.secretFiles[guardmsg.IDOf(stat)] = true
	if stat.Nlink > 1 && !g.isLinked && g.opens != nil {
		// Its other names may lie in directories that are no longer asked about.
		g.isLinked = true
		_ = mark(g.opens, unix.FAN_MARK_FLUSH, 0, "")
	}
}

func (g *Guard) notePlain(stat *unix.Statx_t) {
	if len(g.plainFiles) >= maxPlainFiles {
		clear(g.plainFiles)
	}
	g.plainFiles[held.OriginOf(stat)] = true
}

func (g *Guard) isPlain(stat *unix.Statx_t) bool { return g.plainFiles[held.OriginOf(stat)] }

// coverKnownSecrets comes before the first command.
func (g *Guard) coverKnownSecrets() error {
	if len(g.config.Hidden) > 0 {
		g.watch()
	}
	for _, dir := range g.config.GitDirs {
		g.coverGitDir(dir)
	}
	for _, t := range g.config.Trees {
		if !t.Workspace || !g.config.HasSecrets {
			continue
		}
		entries, _ := entriesOf(t.Target) // Any that are missed are refused when they are opened.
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

// coverGitDir leaves a file that cannot be covered to be refused when it is opened.
func (g *Guard) coverGitDir(dir string) {
	for _, name := range []string{"config", "config.worktree", "FETCH_HEAD", "logs/HEAD"} {
		_ = g.coverSecretsAt(dir + "/" + name)
	}
}

func (g *Guard) coverSecretsAt(name string) error {
	t := g.treeOf(name)
	if t == nil {
		return nil
	}
	return inDirectory(name, func(dir int, base string) error { return g.reload(&place{tree: t, path: name, dir: dir, name: base}) })
}

func (g *Guard) mayHoldKey(t *tree, name string) bool {
	return g.config.HasSecrets && t.Workspace && parent(name) == t.Target && guardmsg.MayHoldKey(path.Base(name))
}

// coverSecrets shows a copy without secrets in place of the host's file, if that has any.
func (g *Guard) coverSecrets(p *place) error {
	if typeOf(&p.host) != unix.S_IFREG || !p.tree.Workspace || g.entries[p.path] != nil {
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
	p.entry = nil
	return g.showRedacted(p)
}

// mayHoldToken reports whether a file is one of a repository's in which a remote's login ends up.
func (g *Guard) mayHoldToken(p *place) bool {
	role := g.gitRole(p)
	return role == roleConfig || role == roleHook || p.tree.isJournal(p.path)
}

// scrubJournal takes the logins out of the host's own journal, which git is about to
// write. Nothing needs them there, and the write then need not be held.
func (g *Guard) scrubJournal(p *place) error {
	e := p.entry
	if e == nil || e.kind != kindRedacted || !p.tree.isJournal(p.path) {
		return nil
	}
	if err := g.keepRedacted(p); err != nil || g.entries[p.path] == nil {
		return errors.Join(err, g.reload(p))
	}
	copied, err := openSource(unix.AT_FDCWD, e.source)
	if err != nil {
		return err
	}
	defer copied.close()
	if err := install(p.dir, p.dir, p.name, copied.copyTo); err != nil {
		return err
	}
	g.forget(e)
	return g.reload(p)
}

func (g *Guard) redact(p *place, text string) (string, error) {
	switch {
	case g.mayHoldKey(p.tree, p.path):
	case g.gitRole(p) == roleConfig:
		return redact.GitConfig(text), nil
	default:
		return redact.URLs(text), nil
	}
	redacted, err := g.supervisor.ask(func(r *guardmsg.Request) ([]*os.File, error) {
		r.Op, r.Text = guardmsg.Redact, []byte(text)
		return nil, nil
	})
	return string(redacted), err
}

// showRedacted makes or renews the copy, or drops it if the host's file has no secret.
func (g *Guard) showRedacted(p *place) error {
	text, err := readText(p.dir, p.name)
	redacted := ""
	switch {
	case errors.Is(err, unix.EACCES):
		return nil
	case err == nil:
		redacted, err = g.redact(p, text)
	case errors.Is(err, unix.EFBIG) && !g.mayHoldKey(p.tree, p.path) && g.gitRole(p) != roleConfig:
		// Git needs a long journal, or a hook that is a program, whole.
		text, err = "", nil
	case errors.Is(err, unix.EFBIG):
		// Too large to search, so it is shown as empty.
		text, err = "secret", nil
	}
	if err != nil {
		return err
	}
	if redacted == text {
		if g.notePlain(&p.host); p.entry != nil {
			delete(g.secretFiles, guardmsg.IDOf(&p.host))
			return g.release(p.entry)
		}
		return nil
	}
	g.noteSecret(&p.host)
	e, err := g.entryFor(p)
	if err != nil {
		return err
	}
	g.copies++
	copied := guardmsg.OwnDir + "/copy-" + strconv.Itoa(g.copies)
	if err := (&source{stat: p.host}).makeLike(withText(redacted))(unix.AT_FDCWD, copied); err != nil {
		return err
	}
	e.dropContent()
	e.source, e.fileType, e.hasSecrets, e.origin = copied, unix.S_IFREG, true, held.OriginOf(&p.host)
	g.enter(p, e)
	return g.show(e.path, e.source)
}

// keepRedacted follows the host's edits.
func (g *Guard) keepRedacted(p *place) error {
	switch e := p.entry; {
	case typeOf(&p.host) != unix.S_IFREG:
		return g.release(e)
	case e.source == "" || held.OriginOf(&p.host) != e.origin:
		return g.showRedacted(p)
	case !g.isShown(e.path, e.source):
		return g.show(e.path, e.source)
	}
	return nil
}
