package view

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/model/spec"
)

// maxHookEntries bounds what is copied of one repository's hooks.
const maxHookEntries = 256

// shareHooks makes a repository's hooks run in the sandbox. It copies those in the git directory, and
// returns the setting that leads git to any that lie elsewhere.
func (p *preparer) shareHooks(r *repository) ([]gitconfig.Setting, error) {
	usual := r.common.path + "/hooks"
	dir, named := usual, ""
	if s, isSet := r.config.last("core.hookspath"); isSet {
		named = p.expand(s.Value)
		dir = gitdir.Resolve(path.Join(p.Path, r.worktree), named)
	}
	if target, err := r.common.Readlink("hooks"); err == nil && dir == usual {
		dir, named = gitdir.Resolve(r.common.path, target), ""
	}
	switch {
	case dir == usual:
		left := maxHookEntries
		return nil, p.copyHooks(r, "hooks", &left)
	case dir == os.DevNull:
	case !p.isVisible(dir):
		p.notice("the git hooks in %s do not run in the sandbox, which cannot see them; to have them run, add --mount %[1]s", dir)
	case named != "" && !path.IsAbs(named):
		return []gitconfig.Setting{{Key: "core.hookspath", Value: named}}, nil
	default:
		return []gitconfig.Setting{{Key: "core.hookspath", Value: p.InSandbox(dir)}}, nil
	}
	return nil, nil
}

// copyHooks copies a directory of the host's hooks, which may call other files in it.
func (p *preparer) copyHooks(r *repository, dir string, left *int) error {
	entries, _ := r.common.Peek(dir, maxHookEntries) // The host's git could not run what cannot be listed.
	for _, entry := range entries {
		name := dir + "/" + entry.Name()
		if *left--; *left < 0 || strings.HasSuffix(name, ".sample") {
			continue
		}
		if entry.IsDir() {
			if err := p.copyHooks(r, name, left); err != nil {
				return err
			}
			continue
		}
		obstacle, err := p.copyHook(r, name, entry.Type())
		if err != nil {
			return err
		}
		if obstacle != "" {
			p.notice("the git hook %s does not run in the sandbox, since %s", path.Join(r.common.path, name), obstacle)
		}
	}
	return nil
}

// copyHook copies one file, or says what keeps it from running.
func (p *preparer) copyHook(r *repository, name string, kind fs.FileMode) (obstacle string, _ error) {
	copied := strconv.Itoa(r.number) + "/" + name
	if kind == fs.ModeSymlink {
		target, _ := r.common.Readlink(name) // If it has just gone, it leads to its own directory.
		switch resolved := gitdir.Resolve(path.Dir(path.Join(r.common.path, name)), target); {
		case spec.Within(r.common.path+"/hooks", resolved) && !path.IsAbs(target):
		case p.isVisible(resolved):
			target = p.InSandbox(resolved)
		case spec.InSystemDirs(resolved) && !p.Image:
			target = resolved
		default:
			return fmt.Sprintf("it leads to a file that the sandbox cannot see; to have it run, add --mount %s", resolved), nil
		}
		return "", errors.Join(p.dirs.MkdirAll(path.Dir(copied)), p.dirs.Symlink(target, copied))
	}
	info, err := r.common.Lstat(name)
	runs := err == nil && info.Mode()&0o100 != 0
	if !runs && slices.Contains(obeyed.HookNames(), strings.TrimPrefix(name, "hooks/")) {
		return "", nil
	}
	text, err := r.common.Text(name, gitmsg.MaxFileBytes)
	if err != nil {
		return err.Error(), nil //nolint:nilerr // It is the hook's obstacle, and no failure of the launch.
	}
	if text, obstacle = p.checkScript(text); obstacle != "" {
		return obstacle, nil
	}
	file, err := p.dirs.Create(copied)
	if err != nil {
		return "", err
	}
	_, err = file.WriteString(text)
	return "", errors.Join(err, file.Chmod(info.Mode().Perm()&0o755|0o600), file.Close())
}

// checkScript returns a script without the comments that may hold a credential, or says what keeps it from running.
func (p *preparer) checkScript(text string) (script, obstacle string) {
	if strings.Contains(text, "\x00") {
		return "", "it is not a script, and may hold a credential"
	}
	if p.Image && strings.Contains(text, "\ngit lfs ") {
		return "", "the image may lack git-lfs"
	}
	var kept strings.Builder
	for line := range strings.Lines(text) {
		isComment := strings.HasPrefix(strings.TrimSpace(line), "#") && !strings.HasPrefix(line, "#!")
		if carried.MayHoldSecret(line) {
			if !isComment {
				return "", fmt.Sprintf("its line %d may hold a credential", strings.Count(kept.String(), "\n")+1)
			}
			line = "#\n"
		}
		if program := p.unseenProgram(line); program != "" && !isComment {
			return "", fmt.Sprintf("it runs a program that the sandbox cannot see; to have it run, add a --mount that has %s", program)
		}
		kept.WriteString(line)
	}
	return kept.String(), ""
}

// unseenProgram returns a program of the host's that a line names by its path, and that the sandbox does not have there.
func (p *preparer) unseenProgram(line string) string {
	for word := range strings.FieldsFuncSeq(line, func(r rune) bool { return strings.ContainsRune(" \t\r\n\"'=!;&|()`", r) }) {
		if !path.IsAbs(word) || spec.InSystemDirs(word) || p.isVisible(word) && p.InSandbox(word) == word {
			continue
		}
		if info, err := os.Stat(word); err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return word
		}
	}
	return ""
}
