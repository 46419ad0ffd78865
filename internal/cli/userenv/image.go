package userenv

import (
	"context"
	"debug/elf"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/cli/output"
)

// NewImageInstallation returns an empty Installation for a sandbox that has an image. Its Paths
// are to be mounted beneath root, where they cover none of the image's files.
func (e *Env) NewImageInstallation(root string) *Installation {
	in := e.NewInstallation()
	in.root = root
	return in
}

// Launcher adds the program at path to an image's installation, and returns a shell script that
// runs it there. The script uses the host's interpreter if that runs in the image, and else the image's.
func (in *Installation) Launcher(ctx context.Context, name, path string) (string, error) {
	if err := in.Add(ctx, name, path); err != nil {
		return "", err
	}
	path = in.Programs[name]
	inside := func(path string) string { return output.ShellQuote(in.root + realPath(path)) }
	refuse := func(needs string) string {
		return "echo " + output.ShellQuote(fmt.Sprintf("supctl: your %s needs %s; use an image that has it, or install %[1]s in the image", name, needs)) + " >&2; exit 127"
	}
	// A login shell resets the PATH, and a profile's ~/.profile can restore it from CORDON_PATH.
	script := "#!/bin/sh\nexport CORDON_PATH=\"${CORDON_PATH:-$PATH}\"\n"
	head := scriptHead(path)
	interpreter := interpreterOf(head)
	if interpreter == "" || IsShell(interpreter) {
		if loader := loaderOf(path); loader != "" {
			script += fmt.Sprintf("[ -e %s ] || { %s; }\n", output.ShellQuote(loader), refuse("the C library that provides "+loader))
		}
		return script + fmt.Sprintf("exec %s \"$@\"\n", inside(path)), nil
	}
	line, _, _ := strings.Cut(strings.TrimPrefix(head, "#!"), "\n")
	words, options := strings.Fields(line), ""
	for _, word := range words[slices.Index(words, interpreter)+1:] {
		options += output.ShellQuote(word) + " "
	}
	own, hosts := filepath.Base(interpreter), interpreter
	if !filepath.IsAbs(interpreter) {
		hosts = in.Programs[interpreter]
	}
	return script + fmt.Sprintf("for program in %s %s; do\n\t\"$program\" --version >/dev/null 2>&1 </dev/null && exec \"$program\" %s%s \"$@\"\ndone\n%s\n",
		inside(hosts), output.ShellQuote(own), options, inside(path), refuse(own+", and this host's does not run in the image")), nil
}

// IsShell reports whether a program is a shell, of which an image has its own.
func IsShell(program string) bool {
	return slices.Contains([]string{"sh", "bash", "dash", "zsh"}, filepath.Base(program))
}

// loaderOf returns the path of the dynamic loader that a program needs, or "" if it needs none.
func loaderOf(path string) string {
	file, err := elf.Open(path)
	if err != nil {
		return ""
	}
	defer file.Close()
	for _, segment := range file.Progs {
		if segment.Type == elf.PT_INTERP {
			loader, _ := io.ReadAll(io.LimitReader(segment.Open(), 4096))
			return strings.TrimRight(string(loader), "\x00")
		}
	}
	return ""
}
