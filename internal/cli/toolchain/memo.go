package toolchain

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/process/atomicfile"
)

const (
	memoVersion = 1
	// memoLife bounds how long a registry's change of its download host goes unnoticed.
	memoLife = 24 * time.Hour
)

// A memo has what a tool printed and what its registries replied, which take most of a second to
// ask for. It is valid while the tool, its settings and its variables stay the same. Output with a
// credential in it is never kept. A nil memo keeps nothing.
type memo struct {
	Version int       `json:"version"`
	Made    time.Time `json:"made"`
	// Sums has the sum of each file of settings.
	Sums    map[string]string `json:"sums"`
	Outputs map[string]string `json:"outputs"`
	Replies map[string]probed `json:"replies"`

	path    string
	changed bool
}

// probed is a registry's reply. Elsewhere is the start of the URL that it redirects to, if that is on another host.
type probed struct {
	Body      string `json:"body,omitempty"`
	URL       string `json:"url"`
	Elsewhere string `json:"elsewhere,omitempty"`
}

// openMemo returns the memo in dir for the query's tool, which is empty if it is missing or out of date.
func (q *query) openMemo(dir string) *memo {
	identity := sha256.New()
	for _, program := range []string{q.program, q.env.Interpreter(q.program)} {
		target, _ := userenv.FollowLinks("/", program)
		if info, err := os.Stat(target); err == nil {
			fmt.Fprintln(identity, program, target, info.Size(), info.ModTime().UnixNano())
		}
	}
	variables := q.env.All()
	relevant := regexp.MustCompile(`(?i)^(npm_|node_|pip_|python|go|cargo|rust|xdg_config|home$|prefix$|netrc$|virtual_env$)|_proxy$`)
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		if relevant.MatchString(name) {
			fmt.Fprintf(identity, "%s=%q\n", name, variables[name])
		}
	}
	m := &memo{path: filepath.Join(dir, fmt.Sprintf("%s-%.16x.json", q.kind, identity.Sum(nil)))}
	text, _ := os.ReadFile(m.path)
	isValid := json.Unmarshal(text, m) == nil && m.Version == memoVersion && time.Since(m.Made).Abs() < memoLife &&
		m.Sums != nil && m.Outputs != nil && m.Replies != nil
	for file, sum := range m.Sums {
		isValid = isValid && q.sumOf(file) == sum
	}
	if !isValid {
		*m = memo{Version: memoVersion, Made: time.Now(), Sums: map[string]string{}, Outputs: map[string]string{}, Replies: map[string]probed{}, path: m.path}
	}
	return m
}

// sumOf returns the sum of a file of settings, with the variables that it names.
func (q *query) sumOf(file string) string {
	var content []byte
	if q.env.Trusted(file) {
		content, _ = os.ReadFile(file)
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(os.Expand(string(content), func(name string) string { return name + "=" + q.env.Get(name) }))))
}

// dependOn makes the memo invalid once one of the files changes, appears or goes.
func (q *query) dependOn(files ...string) {
	for _, file := range files {
		if q.memo != nil && q.memo.Sums[file] == "" {
			q.memo.Sums[file], q.memo.changed = q.sumOf(file), true
		}
	}
}

// output is env.Output, or what that returned last time.
func (q *query) output(ctx context.Context, env *userenv.Env, program string, args ...string) (string, error) {
	if q.memo == nil {
		return env.Output(ctx, program, args...)
	}
	key := strings.Join(args, " ")
	if out, ok := q.memo.Outputs[key]; ok {
		return out, nil
	}
	out, err := env.Output(ctx, program, args...)
	credential := regexp.MustCompile(`(?i)://[^/\s]+@|(token|password|secret|_auth|key)"?\s*[:=]\s*["'][^"']`)
	if err == nil && !credential.MatchString(out) {
		q.memo.Outputs[key], q.memo.changed = out, true
	}
	return out, err
}

// save writes the memo, if it has changed. A failure only makes the next start slower.
func (m *memo) save() {
	if m != nil && m.changed {
		if text, err := json.Marshal(m); err == nil {
			_ = atomicfile.Write(m.path, text)
		}
	}
}
