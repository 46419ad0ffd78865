// Package recipe checks the steps of a template's build, and carries them out in a sandbox.
// It runs as cordon-api's user, and writes no file but through the sandbox.
package recipe

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/remote/template/guest"
)

// Step is one instruction, as the SDK sends it.
type Step struct {
	Type string   `json:"type"`
	Args []string `json:"args"`
	// FilesHash names the archive that a COPY takes its files from.
	FilesHash string `json:"filesHash"`
	// Force bypasses a cache of steps. Every build runs every step.
	Force bool `json:"force"`
	// These told the SDK how to make and send the archive.
	ForceUpload     bool `json:"forceUpload"`
	ResolveSymlinks bool `json:"resolveSymlinks"`
	Gzip            bool `json:"gzip"`
}

var (
	accountPattern  = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,31}(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,31})?$`)
	variablePattern = regexp.MustCompile(`^[^=\x00]+$`)
)

func (s Step) String() string {
	switch s.Type {
	case "ENV", "ARG":
		// The values may be secrets.
		text := s.Type
		for i := 0; i < len(s.Args); i += 2 {
			text += " " + s.Args[i]
		}
		return text
	case "COPY":
		return "COPY " + s.arg(0) + " " + s.arg(1)
	}
	return s.Type + " " + s.arg(0)
}

func (s Step) arg(n int) string {
	if n < len(s.Args) {
		return s.Args[n]
	}
	return ""
}

// Check reports what is wrong with the step's form.
func (s Step) Check() error {
	switch s.Type {
	case "RUN":
		return cmp.Or(s.checkCount(1, 2), checkAccount(s.arg(1)))
	case "WORKDIR":
		return s.checkCount(1, 1)
	case "USER":
		return cmp.Or(s.checkCount(1, 1), checkAccount(s.arg(0)))
	case "COPY":
		_, err := parseMode(s.arg(3))
		return cmp.Or(s.checkCount(2, 4), checkAccount(s.arg(2)), err)
	case "ENV", "ARG":
		for i := 0; i < len(s.Args); i += 2 {
			if !variablePattern.MatchString(s.Args[i]) || i+1 == len(s.Args) {
				return fmt.Errorf("%.100q is not a variable's name, followed by its value", s.Args[i])
			}
		}
		return nil
	}
	return fmt.Errorf("the type %.100q is not supported; use RUN, COPY, ENV, WORKDIR or USER", s.Type)
}

func (s Step) checkCount(required, most int) error {
	if len(s.Args) > most || s.arg(0) == "" || s.arg(required-1) == "" {
		return fmt.Errorf("%s needs %d arguments that are not empty, and takes at most %d", s.Type, required, most)
	}
	return nil
}

func checkAccount(account string) error {
	if account != "" && !accountPattern.MatchString(account) {
		return fmt.Errorf("%.100q is not USER or USER:GROUP", account)
	}
	return nil
}

// Builder applies steps to one sandbox.
type Builder struct {
	Box *client.Sandbox
	// Shell is how the next command would run. Steps change it.
	Shell guest.Shell
	// Output receives what commands write.
	Output io.Writer
	// Archive returns the upload that has a step's FilesHash.
	Archive func(hash string) io.Reader
}

// Apply carries out a step that has passed Check.
func (b *Builder) Apply(ctx context.Context, step Step) error {
	switch step.Type {
	case "RUN":
		shell := b.Shell
		shell.User = cmp.Or(step.arg(1), shell.User)
		if step.arg(1) != "" {
			// It is the directory that stays, when one command is another user's.
			var err error
			if shell.Dir, err = b.absolute(ctx, "."); err != nil {
				return err
			}
		}
		return explain(shell.Command(ctx, b.Box, step.arg(0), b.Output).Run())
	case "COPY":
		return b.copy(ctx, step)
	case "WORKDIR":
		return b.setDir(ctx, step.arg(0))
	case "USER":
		return b.setUser(ctx, step.arg(0))
	}
	return b.setVariables(ctx, step.Args)
}

// explain adds to a command's failure the connections that it was refused.
func explain(err error) error {
	if exit, ok := errors.AsType[*client.ExitError](err); ok && len(exit.Result.GetDenials()) > 0 {
		return fmt.Errorf("%w; the key's network rules refused %s", err, exit.Result.GetDenials()[0].GetHost())
	}
	return err
}

func (b *Builder) setUser(ctx context.Context, account string) error {
	name, _, _ := strings.Cut(account, ":")
	b.Shell.User = account
	if _, err := strconv.Atoi(name); err == nil {
		return nil
	}
	return guest.AddUser(ctx, b.Box, name)
}

func (b *Builder) setDir(ctx context.Context, dir string) (err error) {
	if dir, err = b.absolute(ctx, dir); err != nil {
		return err
	}
	b.Shell.Dir = dir
	return b.ensureDir(ctx, dir, client.Owner(b.Shell.User))
}

// ensureDir makes a directory, unless there is one. One that exists keeps its owner and its mode.
func (b *Builder) ensureDir(ctx context.Context, dir string, options ...client.WriteOption) error {
	if b.isDir(ctx, dir) {
		return nil
	}
	return b.Box.As("root").Mkdir(ctx, dir, options...)
}

// absolute expands the variables in a path, and resolves it against the working directory.
func (b *Builder) absolute(ctx context.Context, name string) (string, error) {
	switch {
	case name == "~" || strings.HasPrefix(name, "~/"):
		name = "$HOME" + name[1:]
	case !path.IsAbs(name) && !strings.HasPrefix(name, "$") && b.Shell.Dir == "":
		name = "$HOME/" + name
	}
	name, err := b.expand(ctx, name)
	if path.IsAbs(name) {
		return path.Clean(name), err
	}
	return path.Join("/", b.Shell.Dir, name), err
}

func (b *Builder) setVariables(ctx context.Context, pairs []string) (err error) {
	// As in a Dockerfile, each value sees the variables as they were before the step.
	next := map[string]string{}
	maps.Copy(next, b.Shell.Env)
	for i := 0; i < len(pairs); i += 2 {
		if next[pairs[i]], err = b.expand(ctx, pairs[i+1]); err != nil {
			return fmt.Errorf("%s: %w", pairs[i], err)
		}
	}
	b.Shell.Env = next
	return nil
}

// maxExpansion bounds a value, as the kernel bounds one variable.
const maxExpansion = 128 << 10

// expand has the sandbox's shell replace $NAME and ${...} in text. It runs no command, and \$ is a dollar sign.
func (b *Builder) expand(ctx context.Context, text string) (string, error) {
	if !strings.Contains(text, "$") {
		return text, nil
	}
	quoted := strings.NewReplacer(`\$`, `\$`, `\`, `\\`, `"`, `\"`, "`", "\\`", "$(", `\$(`, "$$", `\$\$`).Replace(text)
	var problem guest.Tail
	var value boundedBuffer
	cmd := b.Shell.Command(ctx, b.Box, "", &value)
	cmd.Args, cmd.Stderr, cmd.MergeStderr = []string{"/bin/sh", "-c", `printf %s "` + quoted + `"`}, &problem, false
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("expanding its variables: %w%s", err, problem.Suffix())
	}
	return value.text.String(), nil
}

type boundedBuffer struct{ text bytes.Buffer }

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if b.text.Len()+len(p) > maxExpansion {
		return 0, fmt.Errorf("the value is longer than %d bytes", maxExpansion)
	}
	return b.text.Write(p)
}
