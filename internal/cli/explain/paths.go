package explain

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/model/spec"
)

// The bounds on how many of a command's words are looked up, and how many paths are named.
const (
	maxPathWords = 256
	maxPathHints = 3
)

// UnseenPaths names the host's paths in a failed command's arguments that its sandbox
// does not see, each with the way to reach it. sp may be nil.
func UnseenPaths(result *cordonv1.Result, sp *cordonv1.Spec, args []string, cwd string) (lines []string) {
	if sp == nil || result.GetOutcome() != cordonv1.Outcome_OUTCOME_EXITED || result.GetExitCode() == 0 {
		return nil
	}
	words := pathWords(args)
	for _, word := range words[:min(len(words), maxPathWords)] {
		if line := explainPath(sp, word, cwd); line != "" && len(lines) < maxPathHints && !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	return lines
}

// pathWords returns what may be a path: each argument, the value in --flag=VALUE, and
// the absolute paths in the script after a shell's -c.
func pathWords(args []string) (words []string) {
	for i, arg := range args {
		switch _, value, _ := strings.Cut(arg, "="); {
		case i > 0 && slices.Contains([]string{"-c", "-ec", "-lc"}, args[i-1]) && strings.ContainsAny(arg, " \n"):
			inScript := strings.FieldsFunc(arg, func(r rune) bool { return strings.ContainsRune(" \t\n;&|<>()'\"`=", r) })
			words = append(words, slices.DeleteFunc(inScript, func(word string) bool { return !filepath.IsAbs(word) })...)
		case strings.HasPrefix(arg, "-"):
			words = append(words, value)
		default:
			words = append(words, arg)
		}
	}
	return slices.DeleteFunc(words, func(word string) bool { return word == "" })
}

// explainPath returns "" unless word names something of the host's that the sandbox lacks. It
// judges by the name alone, so a link that a workload made cannot choose what is advised.
func explainPath(sp *cordonv1.Spec, word, cwd string) string {
	w, path := sp.GetWorkspace(), filepath.Clean(word)
	switch {
	case filepath.IsAbs(path):
	case filepath.IsAbs(cwd):
		path = filepath.Join(cwd, path)
	case w.GetSource() != "":
		path = filepath.Join(w.GetTarget(), cwd, path)
	default:
		if here, err := os.Getwd(); err != nil || containsHome(here) || !filepath.IsLocal(path) || !isFileOrDir(path) {
			return ""
		}
		return output.ShellQuote(word) + " is in this directory, which the sandbox does not see; launch it with: --workspace ."
	}
	mounts := slices.Clone(sp.GetMounts())
	if w.GetSource() != "" {
		mounts = append(mounts, &cordonv1.Mount{Source: w.GetSource(), Target: w.GetTarget()})
	}
	isMounted := slices.ContainsFunc(mounts, func(m *cordonv1.Mount) bool {
		return spec.Within(m.GetTarget(), path) || spec.Within(path, m.GetTarget())
	})
	if isMounted || needsNoMount(sp, path) || containsHome(path) || !isFileOrDir(path) {
		return ""
	}
	for _, m := range mounts {
		if spec.Within(m.GetSource(), path) {
			return "the host's " + output.ShellQuote(path) + " is " + output.ShellQuote(spec.Rebase(path, m.GetSource(), m.GetTarget())) + " in the sandbox"
		}
	}
	// The flag would take a colon for the start of a target.
	if strings.Contains(path, ":") {
		return ""
	}
	return "the sandbox does not see the host's " + output.ShellQuote(path) + "; launch it with: --mount " + output.ShellQuote(path)
}

// needsNoMount reports whether the sandbox has path without a mount, or was told to hide
// or cover it.
func needsNoMount(sp *cordonv1.Spec, path string) bool {
	holds := func(dir string) bool { return spec.Within(dir, path) }
	private := []string{"/tmp", "/var/tmp", "/run"}
	return spec.InSystemDirs(path) || slices.ContainsFunc([]string{"/proc", "/sys", "/dev", "/run/cordon", "/workspace"}, holds) ||
		slices.ContainsFunc(private, func(dir string) bool { return spec.Within(path, dir) }) ||
		sp.GetFilesystem() == cordonv1.FilesystemMode_FILESYSTEM_MODE_FULL && !slices.ContainsFunc(private, holds) ||
		slices.ContainsFunc(sp.GetHide(), holds) ||
		slices.ContainsFunc(sp.GetVolumes(), func(v *cordonv1.VolumeMount) bool { return holds(v.GetTarget()) }) ||
		slices.ContainsFunc(sp.GetTmpfs(), func(t *cordonv1.Tmpfs) bool { return holds(t.GetTarget()) })
}

// containsHome reports whether path is the user's home or above it, which is too much to advise.
func containsHome(path string) bool {
	home, err := os.UserHomeDir()
	return path == "/" || err == nil && spec.Within(path, filepath.Clean(home))
}

// isFileOrDir reports whether path is a regular file or a directory. Mounts of sockets and
// devices are never advised, since they give access to more than content.
func isFileOrDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && (info.Mode().IsRegular() || info.IsDir())
}
