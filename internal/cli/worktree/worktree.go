// Package worktree gives an agent a git worktree of its own, outside the project, on a branch of
// the same name. It runs with the user's rights.
package worktree

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cli/project"
	"github.com/cordon/cordon/internal/cli/userdir"
	"github.com/cordon/cordon/internal/cli/userenv"
)

// projectLink is a link to the project, beside its worktrees. No branch's name starts with a dot.
const projectLink = ".project"

// Worktree is a project's worktree of one name, which need not exist.
type Worktree struct {
	// Project and Dir are real paths.
	Project, Dir string
	// Branch is the worktree's name.
	Branch string
}

// Named returns where a project's worktree of this name belongs.
func Named(p project.Project, name string) (Worktree, error) {
	// These are the names that both git and a shell take as they are. Git refuses a few more.
	const maxName = 80
	if len(name) > maxName || !regexp.MustCompile(`^[\pL\pN_][\pL\pN_.+/-]*$`).MatchString(name) {
		return Worktree{}, fmt.Errorf("%.100q cannot name a worktree: use at most %d letters, digits and _.+/-, and start with a letter or digit", name, maxName)
	}
	home, err := userdir.Data(userenv.New(os.Environ(), p.Root), "worktrees")
	if err != nil {
		return Worktree{}, fmt.Errorf("there is no place for worktrees: %w", err)
	}
	// No name has a comma. A percent sign would trouble the tools that turn paths into URLs.
	return Worktree{Project: p.Root, Dir: filepath.Join(home, p.Key(), strings.ReplaceAll(name, "/", ",")), Branch: name}, nil
}

// Dirs returns the directories of a project's worktrees, of those that Named has placed.
func Dirs(p project.Project) (dirs []string) {
	home, err := userdir.Data(userenv.New(os.Environ(), p.Root), "worktrees")
	if err != nil {
		return nil
	}
	entries, _ := os.ReadDir(filepath.Join(home, p.Key())) // Most projects have none.
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, filepath.Join(home, p.Key(), entry.Name()))
		}
	}
	return dirs
}

// ProjectOf returns the project whose worktree is at dir, if Named chose that place.
func ProjectOf(dir string) (project.Project, bool) {
	root, err := os.Readlink(filepath.Join(filepath.Dir(dir), projectLink))
	if err != nil {
		return project.Project{}, false
	}
	p := project.Project{Root: root}
	named, err := Named(p, strings.ReplaceAll(filepath.Base(dir), ",", "/"))
	return p, err == nil && named.Dir == dir
}

// Ensure makes the worktree unless it exists, and returns what to tell the user.
func (w Worktree) Ensure(ctx context.Context) (notices []string, err error) {
	g, err := w.git(ctx)
	if err != nil {
		return nil, err
	}
	unlock, err := w.lock()
	if err != nil {
		return nil, err
	}
	defer unlock()
	listing, err := g.run("worktree", "list", "--porcelain")
	if err != nil {
		return nil, err
	}
	registered := slices.Contains(strings.Split(listing, "\n"), "worktree "+w.Dir)
	if _, err := os.Lstat(w.Dir); err == nil && registered {
		return []string{fmt.Sprintf("continuing in the worktree %s", w.Dir)}, nil
	} else if err == nil {
		return nil, fmt.Errorf("%s is no longer a worktree of %s; move it away, or choose another name", w.Dir, w.Project)
	} else if registered {
		// The user has deleted the directory, and git still has its branch as checked out.
		if _, err := g.run("worktree", "remove", "--force", w.Dir); err != nil {
			return nil, err
		}
	}
	return w.create(g)
}

func (w Worktree) create(g *git) (notices []string, err error) {
	if _, err := g.run("check-ref-format", "--branch", w.Branch); err != nil {
		return nil, err
	}
	args, start := []string{"worktree", "add", "--quiet", w.Dir, w.Branch}, "the branch "+w.Branch
	if _, err := g.run("show-ref", "--verify", "--quiet", "refs/heads/"+w.Branch); err != nil {
		commit, err := g.run("rev-parse", "--verify", "--short", "HEAD^{commit}")
		if err != nil {
			return nil, fmt.Errorf("%s has no commit for a worktree to start from", w.Project)
		}
		args = []string{"worktree", "add", "--quiet", "--no-track", "-b", w.Branch, w.Dir, "HEAD"}
		start = fmt.Sprintf("a new branch %s, at %s", w.Branch, commit)
	}
	skipped, err := g.disableFilters()
	if err != nil {
		return nil, err
	}
	if _, err := g.run(args...); err != nil {
		return nil, err
	}
	notices = []string{fmt.Sprintf("made the worktree %s on %s; it has only what is committed", w.Dir, start)}
	if len(skipped) > 0 {
		notices = append(notices, fmt.Sprintf("its files were checked out without the repository's own filters (%s)", strings.Join(skipped, ", ")))
	}
	if _, err := os.Lstat(filepath.Join(w.Dir, ".gitmodules")); err == nil {
		notices = append(notices, "its submodules are empty until you run `git submodule update --init` there")
	}
	return notices, nil
}

// Uncommitted returns the changed and untracked paths of the worktree. It does not look into submodules.
func (w Worktree) Uncommitted(ctx context.Context) (names []string, err error) {
	g, err := w.git(ctx)
	if err != nil {
		return nil, err
	}
	g.env = append(g.env, "GIT_OPTIONAL_LOCKS=0", "GIT_ALLOW_PROTOCOL=")
	repository := func() (string, error) { return g.run("rev-parse", "--path-format=absolute", "--git-common-dir") }
	own, ownErr := repository()
	g.dir = w.Dir
	// A workload may have pointed .git at a repository with a config of its own.
	if found, err := repository(); err != nil || ownErr != nil || found != own {
		return nil, fmt.Errorf("%s is no longer a worktree of %s", w.Dir, w.Project)
	}
	if _, err := g.disableFilters(); err != nil {
		return nil, err
	}
	status, err := g.run("status", "--porcelain", "--no-renames", "--untracked-files=normal", "--ignore-submodules=all")
	for line := range strings.Lines(status) {
		_, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		names = append(names, strings.TrimSpace(name))
	}
	return names, err
}

// lock makes the directory of the project's worktrees, and waits until no other supctl is adding one.
func (w Worktree) lock() (unlock func(), err error) {
	parent := filepath.Dir(w.Dir)
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	if err := os.Symlink(w.Project, filepath.Join(parent, projectLink)); err != nil && !errors.Is(err, os.ErrExist) {
		return nil, err
	}
	dir, err := os.Open(parent)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return func() { _ = dir.Close() }, nil
}

// git runs the user's git in the project, so that it runs no program that a workload could have written.
type git struct {
	ctx          context.Context
	program, dir string
	env          []string
	// settings are the keys and values that override the repository's config.
	settings [][2]string
}

func (w Worktree) git(ctx context.Context) (*git, error) {
	if _, err := os.Lstat(filepath.Join(w.Project, ".git")); err != nil {
		return nil, fmt.Errorf("a worktree needs a git repository, and %s is not the top of one", w.Project)
	}
	env := userenv.New(os.Environ(), w.Project, filepath.Dir(w.Dir))
	program, err := env.Find(ctx, "git")
	// A hook, such as post-checkout, may call the project's scripts.
	g := &git{ctx: ctx, program: program, dir: w.Project,
		settings: [][2]string{{"core.hooksPath", os.DevNull}, {"core.fsmonitor", "false"}, {"submodule.recurse", "false"}}}
	for name, value := range env.ForTools().All() {
		if !slices.Contains([]string{"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_CONFIG_COUNT"}, name) {
			g.env = append(g.env, name+"="+value)
		}
	}
	return g, err
}

// disableFilters turns off the filters that the repository's own config defines, but for Git LFS, and
// returns their names. Their commands may be scripts on the branch.
func (g *git) disableFilters() (names []string, err error) {
	config, err := g.run("config", "--list", "--show-scope", "--null")
	isFilter := regexp.MustCompile(`^filter\.(.+)\.(smudge|clean|process)$`)
	isLFS := regexp.MustCompile(`^git-lfs (smudge|clean|filter-process)( --skip)?( -- %f)?$`)
	for pair := range slices.Chunk(strings.Split(config, "\x00"), 2) {
		key, command, _ := strings.Cut(pair[len(pair)-1], "\n")
		if match := isFilter.FindStringSubmatch(key); match != nil && pair[0] != "system" && pair[0] != "global" && !isLFS.MatchString(command) {
			g.settings = append(g.settings, [2]string{key, ""}, [2]string{"filter." + match[1] + ".required", "false"})
			names = append(names, match[1])
		}
	}
	return slices.Compact(names), err
}

// run returns a git command's output. Its error has git's own message.
func (g *git) run(args ...string) (string, error) {
	cmd := exec.CommandContext(g.ctx, g.program, args...)
	cmd.Dir, cmd.Env = g.dir, append(slices.Clone(g.env), fmt.Sprint("GIT_CONFIG_COUNT=", len(g.settings)))
	for i, setting := range g.settings {
		cmd.Env = append(cmd.Env, fmt.Sprintf("GIT_CONFIG_KEY_%d=%s", i, setting[0]), fmt.Sprintf("GIT_CONFIG_VALUE_%d=%s", i, setting[1]))
	}
	// Git removes a worktree that it has half made, unless it is killed.
	cmd.Cancel = func() error { return cmd.Process.Signal(unix.SIGTERM) }
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && len(exit.Stderr) > 0 {
		lines := strings.Split(strings.TrimSpace(string(exit.Stderr)), "\n")
		fatal := max(slices.IndexFunc(lines, func(line string) bool { return strings.HasPrefix(line, "fatal: ") }), 0)
		err = fmt.Errorf("git %s: %s", args[0], strings.TrimPrefix(lines[fatal], "fatal: "))
	}
	return string(bytes.TrimSpace(out)), err
}
