package mcpserver

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/client/gate"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/model/clip"
)

const (
	// keptAtEachEnd is how much of the start and of the end of a stream the model gets.
	keptAtEachEnd = 16 << 10
	// Models write for bash, which an image may lack.
	chooseShell = `command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"`
)

type execInput struct {
	Command        string  `json:"command" jsonschema:"a script for bash, or for sh where there is no bash"`
	Cwd            string  `json:"cwd,omitempty" jsonschema:"the directory to start in; default: the workspace"`
	Stdin          string  `json:"stdin,omitempty" jsonschema:"the whole of the command's input"`
	TimeoutSeconds float64 `json:"timeout_seconds,omitempty" jsonschema:"when to kill the command and its descendants"`
}

func (in execInput) subject() string { return in.Command }

func (s *server) addExec() {
	add(s, gate.KindShell, &mcp.Tool{
		Name: toolExec,
		Description: fmt.Sprintf("Runs a shell command in the sandbox, for at most %v. Returns its output, its exit code and any hosts that it was refused. "+
			"Files and background jobs last between calls; the working directory and variables do not. Long output loses its middle.", s.Timeout),
	}, s.exec)
}

func (s *server) exec(ctx context.Context, in execInput) (*mcp.CallToolResult, error) {
	if strings.TrimSpace(in.Command) == "" {
		return nil, errors.New("command is empty")
	}
	if in.TimeoutSeconds < 0 {
		return nil, errors.New("timeout_seconds is negative")
	}
	heldBefore := s.heldPaths(ctx)
	var stdout, stderr headAndTail
	cmd := s.Sandbox.Command(ctx, "/bin/sh", "-c", chooseShell, "sh", in.Command)
	cmd.Dir, cmd.Timeout = in.Cwd, s.Timeout
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(in.Stdin), &stdout, &stderr
	if in.TimeoutSeconds > 0 && in.TimeoutSeconds < s.Timeout.Seconds() {
		// Rounded down to zero, it would mean no limit.
		cmd.Timeout = max(time.Millisecond, time.Duration(in.TimeoutSeconds*float64(time.Second)))
	}
	err := cmd.Run()
	if cmd.Result == nil {
		return nil, err
	}

	// The status and each stream get a content block of their own, so that a command's
	// output cannot imitate the status.
	status := append([]string{fmt.Sprintf("exit code %d", cmd.Result.GetExitCode())}, explain.End(cmd.Result, s.spec.GetLimits())...)
	lost, outputLost := errors.AsType[*client.LostOutputError](err)
	if outputLost {
		status = append(status, lost.Error())
	}
	if held := slices.DeleteFunc(s.heldPaths(ctx), func(name string) bool { return slices.Contains(heldBefore, name) }); len(held) > 0 {
		status = append(status, s.describeHeld(held))
	}
	parts := []string{strings.Join(append(status, s.refusals(cmd.Result.GetDenials())...), "\n")}
	if stdout.total > 0 {
		parts = append(parts, "stdout:\n"+stdout.String())
	}
	if stderr.total > 0 {
		parts = append(parts, "stderr:\n"+stderr.String())
	}
	result := text(parts...)
	result.IsError = cmd.Result.GetExitCode() != 0 || outputLost
	return result, nil
}

func (s *server) refusals(denials []*cordonv1.Denial) []string {
	if len(denials) == 0 {
		return nil
	}
	// With no network, only the next sandbox can be given a rule.
	closed := s.spec.GetNetwork().GetMode() == cordonv1.NetworkMode_NETWORK_MODE_NONE
	remedies := explain.Remedies{Supctl: s.Supctl, Sandbox: s.Sandbox.ID(), Ended: closed}
	return append([]string{"The sandbox's network policy refused the following. Only the user can change it, from outside; ask them if you need to."},
		explain.Denials(denials, remedies)...)
}

// headAndTail keeps the start and the end of a stream, which usually hold the first error
// and the summary.
type headAndTail struct {
	head, tail []byte
	total      int64
}

func (e *headAndTail) Write(p []byte) (int, error) {
	e.total += int64(len(p))
	n := min(len(p), keptAtEachEnd-len(e.head))
	e.head = append(e.head, p[:n]...)
	e.tail = append(e.tail, p[max(n, len(p)-keptAtEachEnd):]...)
	e.tail = e.tail[max(0, len(e.tail)-keptAtEachEnd):]
	return len(p), nil
}

func (e *headAndTail) String() string {
	head, gap, tail := e.head, "", e.tail
	if e.total > int64(len(head)+len(tail)) {
		head, tail = clip.TrimEnd(head), clip.TrimStart(tail)
		gap = fmt.Sprintf("\n[%d bytes left out]\n", e.total-int64(len(head)+len(tail)))
	}
	return strings.ToValidUTF8(string(head)+gap+string(tail), "\uFFFD")
}
