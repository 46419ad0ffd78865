package gvisor

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

// outputBytes bounds what runsc and the guest can write to their stderr.
const outputBytes = 4 << 10

// runs counts an instance's calls of runsc.
type runs struct{ count atomic.Uint64 }

// nextID returns an id for a command of the enclosure. The time sets it apart from an earlier supervisor's.
func (r *runs) nextID() uint64 { return uint64(initmsg.Now()) + r.count.Add(1) } //nolint:gosec // The clock is positive.

// runsc runs one of runsc's subcommands in the enclosure, and waits for its end. options are its flags without their dashes.
func (i *instance) runsc(ctx context.Context, stdin *os.File, verb string, options ...string) error {
	request, err := memoryFile("request")
	if err != nil {
		return err
	}
	defer request.Close()
	output, err := newOutput()
	if err != nil {
		return err
	}
	defer output.Close()
	err = json.NewEncoder(request).Encode(runscmsg.Request{
		Verb: verb, Options: options, Root: i.outer.RootPlan(), MemoryBytes: i.sandbox.Spec.Limits.MemoryBytes, Program: guestmsg.Binary, Env: guestmsg.Env(),
	})
	if err != nil {
		return err
	}
	process, err := i.outer.NewProcess(i.runs.nextID(), backend.Timing{Began: initmsg.Now()})
	if err != nil {
		return err
	}
	defer process.Release()
	launcher := initmsg.Program{Argv: [][]byte{[]byte(runscmsg.BinDir + "/" + runscmsg.Role)}, Dir: "/"}
	if err := process.Start(launcher, [3]*os.File{stdin, request, output}); err != nil {
		return err
	}
	exit, err := process.Wait(ctx, func(int) {})
	if err != nil {
		return fmt.Errorf("runsc %s: %w", verb, err)
	}
	if exit.Status == 0 {
		return nil
	}
	if usage, err := i.outer.Usage(); err == nil && usage.OOMKills > 0 {
		return errdefs.New(errdefs.LaunchFailed, "spec.limits.memory_bytes", "gVisor needs more: %s", i.outer.ExplainOOM())
	}
	text := make([]byte, outputBytes)
	_, _ = output.ReadAt(text, 0) // Without the text, the error still names the call.
	return errdefs.New(errdefs.LaunchFailed, spec.IsolationField, "runsc %s has failed: %q", verb, bytes.Trim(text, "\x00\n"))
}

func memoryFile(name string) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

// newOutput returns a file of outputBytes that cannot grow. A pipe would make checkpoints fail.
func newOutput() (*os.File, error) {
	file, err := memoryFile("output")
	if err != nil {
		return nil, err
	}
	if err = file.Truncate(outputBytes); err == nil {
		_, err = unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	return file, err
}
