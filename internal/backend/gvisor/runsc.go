package gvisor

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

// outputBytes bounds what runsc and the guest can write to their stderr.
const outputBytes = 4 << 10

// runs counts an instance's calls of runsc.
type runs struct{ count atomic.Uint64 }

// nextID returns an id for a command of the enclosure. The time sets it apart from an earlier supervisor's.
func (r *runs) nextID() uint64 { return uint64(initmsg.Now()) + r.count.Add(1) } //nolint:gosec // The clock is positive.

// runsc runs one of runsc's subcommands in the enclosure, and waits for its end. stdin may be nil.
func (i *instance) runsc(ctx context.Context, stdin *os.File, verb string, options ...string) error {
	output, err := newOutput()
	if err != nil {
		return err
	}
	defer output.Close()
	process, err := i.outer.NewProcess(i.runs.nextID(), backend.Timing{Began: initmsg.Now()})
	if err != nil {
		return err
	}
	defer process.Release()
	program := initmsg.Program{Dir: "/"}
	for _, arg := range i.boot.kernel.Command(verb, options...) {
		program.Argv = append(program.Argv, []byte(arg))
	}
	if err := process.Start(program, [3]*os.File{cmp.Or(stdin, output), output, output}); err != nil {
		return err
	}
	exit, err := process.Wait(ctx, func(int) {})
	if err != nil {
		return fmt.Errorf("runsc %s: %w", verb, err)
	}
	if exit.Status == 0 {
		return nil
	}
	return i.failure("runsc "+verb+" has failed", output)
}

// failure returns the error for a call of runsc that has failed, with what that has printed.
func (i *instance) failure(what string, output *os.File) error {
	if usage, err := i.outer.Usage(); err == nil && usage.OOMKills > 0 {
		return errdefs.New(errdefs.LaunchFailed, "spec.limits.memory_bytes", "gVisor needs more: %s", i.outer.ExplainOOM())
	}
	text := make([]byte, outputBytes)
	_, _ = output.ReadAt(text, 0) // Without the text, the error still names the call.
	return errdefs.New(errdefs.LaunchFailed, spec.IsolationField, "%s: %q", what, bytes.Trim(text, "\x00\n"))
}

// newOutput returns a file of outputBytes that cannot grow. A pipe would make checkpoints fail.
func newOutput() (*os.File, error) {
	fd, err := unix.MemfdCreate("output", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "output")
	if err = file.Truncate(outputBytes); err == nil {
		_, err = unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	return file, err
}
