// Package standalone starts a private supervisor for one invocation of supctl, and stops
// it again. It runs with the user's rights, which for this must be root's.
package standalone

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/reword"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/model/advice"
)

// Flags are --standalone and --supervisor-config.
type Flags struct {
	Wanted bool
	// Config is the file with the operator's policy, or "".
	Config string
}

// AddFlags registers the flags on cmd.
func AddFlags(cmd *cobra.Command) *Flags {
	f := &Flags{}
	cmd.Flags().BoolVar(&f.Wanted, "standalone", false, "as root, start a private supervisor for this one run")
	cmd.Flags().Var(cmdline.SetString(&f.Config), "supervisor-config", "with --standalone, take the operator's policy from `FILE`")
	return f
}

// Check refuses flags and specs that a private supervisor cannot serve. spec may be nil.
func (f *Flags) Check(socket string, spec *cordonv1.Spec) error {
	switch {
	case !f.Wanted && f.Config != "":
		return cmdline.Usagef("--supervisor-config needs --standalone")
	case !f.Wanted:
		return nil
	case socket != "":
		return cmdline.Usagef("--standalone starts its own supervisor, so it takes no --socket")
	case spec.GetWorkspace().GetCopyOnWrite():
		return cmdline.Usagef("--cow keeps changes in the supervisor, which with --standalone ends before they can be applied; " +
			"run on a copy of the workspace, or use a supervisor that stays")
	case os.Geteuid() != 0:
		return errors.New("--standalone needs root, since it starts a supervisor; run it with sudo")
	}
	return nil
}

// FindProgram returns the path of the supervisor program. It prefers the one beside
// supctl, which has the same version and is found even when sudo has replaced PATH.
func FindProgram() (string, error) {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), "supervisor")); err == nil {
			return path, nil
		}
	}
	path, err := exec.LookPath("supervisor")
	if err != nil {
		return "", errors.New("the program supervisor is neither beside supctl nor on PATH; install the two together")
	}
	return path, nil
}

// privateSupervisor is a child process that serves until its stdin closes, so it also ends
// if supctl is killed.
type privateSupervisor struct {
	cmd   *exec.Cmd
	stdin io.Closer
	log   bytes.Buffer
}

// Start starts a private supervisor and points the session's client at it. The caller must
// call stop, which returns once the supervisor and its sandboxes are gone.
func Start(ctx context.Context, sess *session.Session, config string) (stop func() error, err error) {
	program, err := FindProgram()
	if err != nil {
		return nil, err
	}
	p := &privateSupervisor{cmd: exec.Command(program, "standalone", "--config", config)}
	// A session of its own keeps the supervisor from getting signals meant for the
	// command.
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	p.cmd.Stderr = &p.log
	if p.stdin, err = p.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	announcement, err := p.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	unwatch := context.AfterFunc(ctx, func() { _ = announcement.Close() })
	socket, err := bufio.NewReader(announcement).ReadString('\n')
	unwatch()
	if err != nil {
		if failure := p.stop(); ctx.Err() == nil {
			return nil, fmt.Errorf("the private supervisor did not start: %w", cmp.Or(failure, err))
		}
		return nil, ctx.Err()
	}
	socket = strings.TrimSuffix(socket, "\n")
	// A private supervisor is never restarted, so the client does not wait for one.
	private, err := client.New(socket, client.Reconnect(0), reword.Option())
	if err != nil {
		return nil, errors.Join(err, p.stop())
	}
	_ = sess.Client.Close() // It has not been used.
	sess.Client, sess.Socket = private, socket
	return func() error {
		// The supervisor waits for its clients to leave before it exits.
		_ = private.Close()
		err := p.stop()
		if err == nil {
			sess.SayAll(p.logLines())
		}
		return err
	}, nil
}

// stop ends the supervisor, and cleans up after it if it has crashed.
func (p *privateSupervisor) stop() error {
	_ = p.stdin.Close() // A pipe has nothing to report.
	err := p.cmd.Wait()
	if err == nil {
		return nil
	}
	// Exit code 1 is a failure that the supervisor has reported and cleaned up after.
	if p.cmd.ProcessState.ExitCode() != 1 {
		fmt.Fprintf(&p.log, "the private supervisor died (%v)\n", err)
		sweep := exec.Command(p.cmd.Path, "standalone", "--sweep")
		sweep.SysProcAttr, sweep.Stderr = p.cmd.SysProcAttr, &p.log
		_ = sweep.Run() // The log has the cause, and the next run sweeps again.
	}
	return errors.New(strings.Join(p.logLines(), "; "))
}

// logLines returns what the supervisor wrote to stderr, reworded. A line of JSON has the
// advice in the lines that follow.
func (p *privateSupervisor) logLines() (lines []string) {
	var all []advice.Advice
	for line := range strings.Lines(p.log.String()) {
		if more := []advice.Advice(nil); json.Unmarshal([]byte(line), &more) == nil {
			all = append(all, more...)
			continue
		}
		line = reword.Text(line, all)
		lines = append(lines, strings.TrimPrefix(strings.TrimSpace(line), "supervisor: "))
	}
	return lines
}
