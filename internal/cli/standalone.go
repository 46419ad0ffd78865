package cli

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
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
)

// standaloneFlags say whether run is to bring its own supervisor.
type standaloneFlags struct {
	wanted bool
	config string
}

func addStandaloneFlags(cmd *cobra.Command) *standaloneFlags {
	f := &standaloneFlags{}
	cmd.Flags().BoolVar(&f.wanted, "standalone", false, "as root, start a private supervisor for this one run")
	cmd.Flags().Var(setString(&f.config), "supervisor-config", "with --standalone, take the operator's policy from `FILE`")
	return f
}

func (f *standaloneFlags) check(socket string, spec *cordonv1.Spec) error {
	switch {
	case !f.wanted && f.config != "":
		return usagef("--supervisor-config needs --standalone")
	case !f.wanted:
		return nil
	case socket != "":
		return usagef("--standalone starts its own supervisor, so it takes no --socket")
	case spec.GetWorkspace().GetCopyOnWrite():
		return usagef("--cow keeps changes in the supervisor, which with --standalone ends before they can be applied; " +
			"run on a copy of the workspace, or use a supervisor that stays")
	case os.Geteuid() != 0:
		return errors.New("--standalone needs root, since it starts a supervisor; run it with sudo")
	}
	return nil
}

// findSupervisor prefers the one beside supctl, which is of the same version and
// is found even when sudo has replaced PATH.
func findSupervisor() (string, error) {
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

// privateSupervisor is a child that serves until its lifeline closes, which the
// kernel sees to if supctl is killed.
type privateSupervisor struct {
	cmd      *exec.Cmd
	lifeline io.Closer
	log      bytes.Buffer
}

// startSupervisor points a's client at a supervisor of its own. The caller must
// call stop, which returns once nothing of it is left.
func (a *app) startSupervisor(ctx context.Context, config string) (stop func() error, err error) {
	program, err := findSupervisor()
	if err != nil {
		return nil, err
	}
	p := &privateSupervisor{cmd: exec.Command(program, "standalone", "--config", config)}
	// Signals from the terminal, and to the job's process group, are the command's.
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	p.cmd.Stderr = &p.log
	if p.lifeline, err = p.cmd.StdinPipe(); err != nil {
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
	// No other will take its place.
	private, err := client.New(socket, client.Reconnect(0))
	if err != nil {
		return nil, errors.Join(err, p.stop())
	}
	_ = a.client.Close() // It has not been used.
	a.client, a.socket = private, socket
	return func() error {
		// Or the supervisor would wait for it to go.
		_ = private.Close()
		err := p.stop()
		if err == nil {
			a.sayAll(p.said())
		}
		return err
	}, nil
}

func (p *privateSupervisor) stop() error {
	_ = p.lifeline.Close() // A pipe has nothing to report.
	err := p.cmd.Wait()
	if err == nil {
		return nil
	}
	// It cleans up after every failure that it reports itself.
	if p.cmd.ProcessState.ExitCode() != 1 {
		fmt.Fprintf(&p.log, "the private supervisor died (%v)\n", err)
		sweep := exec.Command(p.cmd.Path, "standalone", "--sweep")
		sweep.SysProcAttr, sweep.Stderr = p.cmd.SysProcAttr, &p.log
		_ = sweep.Run() // It has said why, and the next run tries again.
	}
	return errors.New(strings.Join(p.said(), "; "))
}

func (p *privateSupervisor) said() (lines []string) {
	for line := range strings.Lines(p.log.String()) {
		lines = append(lines, strings.TrimPrefix(strings.TrimSpace(line), "supervisor: "))
	}
	return lines
}
