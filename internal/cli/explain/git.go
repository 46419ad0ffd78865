package explain

import (
	"bytes"
	"io"
	"regexp"
	"strings"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// GitWatch notices in a command's output that git could not write to its directory, or to that of a new worktree.
type GitWatch struct{ refused, noRoom atomic.Bool }

// Writer returns a writer that passes everything on to w.
func (g *GitWatch) Writer(w io.Writer) io.Writer { return gitWatchWriter{w, g} }

type gitWatchWriter struct {
	io.Writer
	watch *GitWatch
}

// Write looks at each piece by itself, since git writes each error at once.
func (w gitWatchWriter) Write(p []byte) (int, error) {
	if before, _, found := bytes.Cut(p, []byte("Read-only file system")); found {
		line := before[bytes.LastIndexByte(before, '\n')+1:]
		if bytes.Contains(line, []byte(".git/")) || bytes.Contains(line, []byte("/run/cordon/git/")) {
			w.watch.refused.Store(true)
		}
	}
	if _, rest, found := bytes.Cut(p, []byte("could not create leading directories of '")); found &&
		(bytes.Contains(rest, []byte("/.git': Permission denied")) || bytes.Contains(rest, []byte("/.git': Read-only file system"))) {
		w.watch.noRoom.Store(true)
	}
	return w.Writer.Write(p)
}

// ReadOnlyGit advises on a failed command whose git could not write. It goes by what g has seen, and by the
// command's own words, since git stash fails without saying why. sp may be nil.
func (g *GitWatch) ReadOnlyGit(result *cordonv1.Result, sp *cordonv1.Spec, argv []string) []string {
	w := sp.GetWorkspace()
	if result.GetExitCode() != 0 && g.noRoom.Load() && w.GetGit() != cordonv1.GitMode_GIT_MODE_READONLY {
		return []string{"a new worktree must lie in a directory that the sandbox may write; put it in the workspace, as with: git worktree add .worktrees/NAME"}
	}
	if result.GetExitCode() == 0 || w.GetSource() == "" || w.GetGit() != cordonv1.GitMode_GIT_MODE_READONLY {
		return nil
	}
	if !g.refused.Load() && !regexp.MustCompile(`^(\S*/)?git stash( (-|push|save).*)?$`).MatchString(strings.Join(argv, " ")) {
		return nil
	}
	return []string{"git is read-only in this sandbox; to let it commit and fetch, launch it with: --git sync"}
}

// WithoutGitNotices returns a command's result without the notices on git that end its message. It is
// for a command whose sandbox has ended, since a teardown says again whichever of them still hold.
func WithoutGitNotices(result *cordonv1.Result, sp *cordonv1.Spec) *cordonv1.Result {
	if result == nil || sp.GetWorkspace().GetGit() != cordonv1.GitMode_GIT_MODE_SYNC {
		return result
	}
	result = proto.CloneOf(result)
	result.Message = regexp.MustCompile(`(^|; )(in /|git is not in step |the sandbox's work in git ).*`).ReplaceAllString(result.GetMessage(), "")
	return result
}
