// Package coprocess runs a command that answers requests on its standard input, with the user's rights.
package coprocess

import (
	"bufio"
	"errors"
	"io"
	"os/exec"
	"sync"
	"time"
)

// Process is such a command. Its owner must call Stop.
type Process struct {
	cmd *exec.Cmd
	in  io.WriteCloser
	out *bufio.Reader
}

// Start starts a command.
func Start(cmd *exec.Cmd) (*Process, error) {
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &Process{cmd, in, bufio.NewReader(out)}, nil
}

// Ask sends a request, and calls read for the answer. It kills a process that takes longer than patience.
func (p *Process) Ask(request []byte, patience time.Duration, read func(*bufio.Reader) error) error {
	defer time.AfterFunc(patience, func() { _ = p.cmd.Process.Kill() }).Stop()
	var writer sync.WaitGroup
	defer writer.Wait()
	// A failed write shows as a failed read.
	writer.Go(func() { _, _ = p.in.Write(request) })
	return read(p.out)
}

// Stop kills the process, and waits for it.
func (p *Process) Stop() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
}
