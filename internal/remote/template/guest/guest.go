// Package guest runs a template's commands inside a sandbox: those that add an account, and those
// that start its server. It runs as cordon-api's user.
package guest

import (
	"context"
	_ "embed"
	"fmt"
	"io"
	"strings"

	"github.com/cordon/cordon/client"
)

//go:embed adduser.sh
var addUserScript string

// Shell says how a template's commands are run.
type Shell struct {
	// User is USER or USER:GROUP.
	User string `json:"user"`
	// Dir is the working directory. Empty means the user's home.
	Dir string            `json:"dir,omitempty"`
	Env map[string]string `json:"env,omitempty"`
}

// loginShell runs $1 in bash, as the SDK runs its commands, or in sh where an image has no bash.
const loginShell = `[ -n "$2" ] || cd "$HOME" 2>/dev/null; [ ! -x /bin/bash ] || exec /bin/bash -l -c "$1"; exec /bin/sh -l -c "$1"`

// Command prepares a script, whose two streams go to output.
func (s Shell) Command(ctx context.Context, box *client.Sandbox, script string, output io.Writer) *client.Cmd {
	cmd := box.Command(ctx, "/bin/sh", "-c", loginShell, "sh", script, s.Dir)
	cmd.User, cmd.Dir, cmd.Stdout, cmd.MergeStderr = s.User, s.Dir, output, true
	if s.Dir == "" {
		cmd.Dir = "/"
	}
	for name, value := range s.Env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	return cmd
}

// AddUser gives the sandbox an account with a home and the right to use sudo, unless it has one of that name.
func AddUser(ctx context.Context, box *client.Sandbox, name string) error {
	var output Tail
	cmd := box.Command(ctx, "/bin/sh", "-c", addUserScript, "sh", name)
	cmd.Dir, cmd.Stdout, cmd.MergeStderr = "/", &output, true
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("adding the user %q, which takes /bin/sh: %w%s", name, err, output.Suffix())
	}
	return nil
}

// tailBytes is how much a Tail keeps.
const tailBytes = 2 << 10

// Tail is a writer that keeps the end of a command's output, for an error message.
type Tail struct{ text []byte }

func (t *Tail) Write(p []byte) (int, error) {
	t.text = append(t.text, p[max(0, len(p)-tailBytes):]...)
	t.text = t.text[max(0, len(t.text)-tailBytes):]
	return len(p), nil
}

// Suffix returns the output as the end of an error's text, or "" if there was none.
func (t *Tail) Suffix() string {
	if text := strings.TrimSpace(string(t.text)); text != "" {
		return fmt.Sprintf("; its output ends with %q", text)
	}
	return ""
}
