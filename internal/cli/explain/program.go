package explain

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/spec"
)

// exitNotFound is how shells, env and the dynamic loader report a missing file.
const exitNotFound = 127

// MissingProgram advises on a command that exited with 127: it names the flags that would
// give the sandbox the missing program or library.
func MissingProgram(result *cordonv1.Result, sp *cordonv1.Spec, program, cwd string) []string {
	if result.GetExitCode() != exitNotFound {
		return nil
	}
	var why string
	if result.GetOutcome() == cordonv1.Outcome_OUTCOME_EXITED {
		why = "exit code 127 usually means that a program or a library was not found; "
	}
	if sp.GetImage() != nil {
		return []string{why + "the sandbox has the image's programs, and not the host's: install what is missing in it, or add --mount PATH"}
	}
	if flags := flagsToExpose(sp, program, cwd); len(flags) > 0 {
		return []string{"on the host, " + output.ShellQuote(program) + " uses files that the sandbox does not find; launch it with: " + strings.Join(flags, " ")}
	}
	return []string{why + "a sandbox sees the system directories and its workspace: show another path with --mount PATH, and pass on your PATH with --env PATH"}
}

// flagsToExpose returns the flags with which a sandbox would run program as the host does.
func flagsToExpose(sp *cordonv1.Spec, program, cwd string) (flags []string) {
	w := sp.GetWorkspace()
	if strings.Contains(program, "/") && !filepath.IsAbs(program) {
		if program = filepath.Join(cwd, program); !filepath.IsAbs(program) {
			program = filepath.Join(w.GetTarget(), program)
		}
		if w.GetSource() != "" {
			program = spec.Rebase(program, w.GetTarget(), w.GetSource())
		}
	}
	missing := userenv.New(os.Environ()).MissingFor(program, func(path string) bool {
		return spec.InSystemDirs(path) || sp.GetFilesystem() == cordonv1.FilesystemMode_FILESYSTEM_MODE_FULL ||
			w.GetSource() != "" && (spec.Within(w.GetSource(), path) || spec.Within(w.GetTarget(), path)) ||
			slices.ContainsFunc(sp.GetMounts(), func(m *cordonv1.Mount) bool { return spec.Within(m.GetTarget(), path) })
	})
	for _, path := range missing.Mounts {
		flags = append(flags, "--mount "+output.ShellQuote(path))
	}
	if _, given := sp.GetEnv()["PATH"]; !given && slices.ContainsFunc(missing.OnPath, func(found string) bool {
		return !slices.Contains(filepath.SplitList(spec.DefaultPath), filepath.Dir(found))
	}) {
		flags = append(flags, "--env PATH")
	}
	return flags
}
