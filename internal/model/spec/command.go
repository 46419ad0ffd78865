package spec

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// The sizes count each entry's terminator and pointer, as the kernel does.
const (
	MaxArgvBytes  = 1 << 20
	MaxEnvBytes   = 1 << 20
	entryOverhead = 9
	maxUserBytes  = 256
	maxAnnotation = 64 << 10
	maxSignal     = 64
)

// Command is a program to run.
type Command struct {
	Argv    [][]byte
	Env     map[string]string
	Cwd     string
	Timeout time.Duration
	// Terminal is nil for pipes.
	Terminal *TerminalSize
	// MergeStderr makes stderr the same pipe as stdout.
	MergeStderr bool
	// User is USER or USER:GROUP in the sandbox, or empty for the sandbox's own user.
	User string
	// CwdFromHome makes a Cwd that is not absolute relative to User's home.
	CwdFromHome bool `json:",omitempty"`
	// Annotation is the caller's own text.
	Annotation string `json:",omitempty"`
}

// TerminalSize is in characters.
type TerminalSize struct {
	Columns, Rows uint32
	// The size in pixels is zero if it is unknown.
	WidthPixels, HeightPixels uint16 `json:",omitempty"`
}

// Check reports every problem in c, whose place in the request is field.
func (c Command) Check(field string) error {
	var problems errdefs.Problems
	if len(c.Argv) == 0 || len(c.Argv[0]) == 0 {
		problems.Addf(field+".argv", "name a program to run")
	}
	size := 0
	for i, arg := range c.Argv {
		size += len(arg) + entryOverhead
		if bytes.IndexByte(arg, 0) >= 0 {
			problems.Addf(fmt.Sprintf("%s.argv[%d]", field, i), "has a NUL byte")
		}
	}
	if size > MaxArgvBytes {
		problems.Addf(field+".argv", "%d bytes; at most %d", size, MaxArgvBytes)
	}
	checkEnv(&problems, field+".env", c.Env)
	if len(c.Cwd) > maxPathBytes || strings.ContainsRune(c.Cwd, 0) {
		problems.Addf(field+".cwd", "%.80q is too long or has a NUL byte", c.Cwd)
	}
	if len(c.User) > maxUserBytes || strings.ContainsRune(c.User, 0) {
		problems.Addf(field+".user", "%.80q is too long or has a NUL byte", c.User)
	}
	if c.CwdFromHome && c.User == "" {
		problems.Addf(field+".cwd_from_home", "it needs a user")
	}
	if len(c.Annotation) > maxAnnotation {
		problems.Addf(field+".annotation", "%d bytes; at most %d", len(c.Annotation), maxAnnotation)
	}
	checkDuration(&problems, field+".timeout", c.Timeout)
	if c.Terminal != nil {
		c.Terminal.check(&problems, field+".terminal")
	}
	return problems.Err()
}

// Check reports a size that a terminal cannot have.
func (t TerminalSize) Check(field string) error {
	var problems errdefs.Problems
	t.check(&problems, field)
	return problems.Err()
}

func (t TerminalSize) check(problems *errdefs.Problems, field string) {
	if max(t.Columns, t.Rows) > math.MaxUint16 {
		problems.Addf(field, "%d by %d; each is at most %d", t.Columns, t.Rows, math.MaxUint16)
	}
}

// CheckSignal returns an error if the number is not a signal's.
func CheckSignal(field string, signal uint32) error {
	if signal < 1 || signal > maxSignal {
		return errdefs.New(errdefs.InvalidArgument, field, "%d is not a signal; they run from 1 to %d", signal, maxSignal)
	}
	return nil
}

// checkEnv adds a problem for each invalid variable. A value may be a secret, so it never
// quotes one, nor what follows an '=' in a name.
func checkEnv(problems *errdefs.Problems, field string, env map[string]string) {
	size := 0
	for _, name := range slices.Sorted(maps.Keys(env)) {
		size += len(name) + len("=") + len(env[name]) + entryOverhead
		shown, _, hasEquals := strings.Cut(name, "=")
		switch {
		case name == "" || hasEquals || strings.ContainsRune(name, 0):
			problems.Addf(field, "%.80q: a name cannot be empty or have '=' or a NUL byte", shown)
		case strings.ContainsRune(env[name], 0):
			problems.Addf(field, "the value of %.80q has a NUL byte", name)
		}
	}
	if size > MaxEnvBytes {
		problems.Addf(field, "%d bytes; at most %d", size, MaxEnvBytes)
	}
}

// Environment merges layers of variables, of which later ones win, into sorted
// NAME=value entries.
func Environment(layers ...map[string]string) []string {
	merged := map[string]string{}
	for _, layer := range layers {
		maps.Copy(merged, layer)
	}
	entries := make([]string, 0, len(merged))
	for _, name := range slices.Sorted(maps.Keys(merged)) {
		entries = append(entries, name+"="+merged[name])
	}
	return entries
}

// FilterAdvice explains the signal SIGSYS, by which the seccomp filter ends a process.
const FilterAdvice = "the sandbox's system call filter ends any program that makes 32-bit calls; use a 64-bit build of it"

// DefaultPath is a command's PATH unless the spec or the command sets one.
const DefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
