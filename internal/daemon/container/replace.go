package container

import (
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"
	"time"
)

const (
	// startTimeout and stopTimeout are how long a supervisor may take to serve, and to exit, before it is killed.
	startTimeout = 2 * time.Minute
	stopTimeout  = 30 * time.Second

	// An installed supervisor writes serving to reportDescriptor, or else why it cannot serve, and closes it.
	// A container outlasts many releases, so neither may change.
	reportDescriptor = 3
	serving          = "serving"
	maxReport        = 4096
)

// Reporter is called first by an installed supervisor. It must call the result with nil once it serves,
// or with the reason why it cannot. Later calls do nothing.
func Reporter() (report func(error)) {
	syscall.CloseOnExec(reportDescriptor)
	pipe := os.NewFile(reportDescriptor, "report")
	return func(err error) {
		text := serving
		if err != nil {
			text = err.Error()
		}
		_, _ = pipe.WriteString(text)
		_ = pipe.Close()
	}
}

// startCurrent starts the release that last served. If that fails the container goes on,
// since its end would be the sandboxes' too, and another release can still adopt them.
func (p *parent) startCurrent() {
	if current := p.releases.current(); current == "" {
		p.log.Info("waiting for a release to be installed", "releases", p.releases.dir)
	} else if err := p.startRelease(current); err != nil {
		p.log.Error("the installed release does not start; waiting for another", "release", current, "error", err)
	}
}

// replace has another release adopt the sandboxes. If that one does not start, the old one returns.
func (p *parent) replace(release string) error {
	if p.pid != 0 && release == p.releases.current() {
		return nil
	}
	p.log.Info("changing the supervisor; the sandboxes keep running", "release", release)
	p.kill(syscall.SIGTERM)
	p.awaitExit()
	if err := p.startRelease(release); err != nil {
		p.log.Error("the new release does not start; going back", "release", release, "error", err)
		p.startCurrent()
		return fmt.Errorf("the new supervisor does not start: %w", err)
	}
	return p.releases.setCurrent(release)
}

// startRelease returns once the supervisor serves, or has ended.
func (p *parent) startRelease(release string) error {
	report, childsEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	defer report.Close()
	program, config := releaseFiles(p.releases.dir, release)
	err = p.fork(program, append(slices.Clone(os.Args), "--config", config), childsEnd.Fd())
	_ = childsEnd.Close()
	if err != nil {
		return err
	}
	_ = report.SetReadDeadline(time.Now().Add(startTimeout)) // A pipe supports deadlines.
	text, err := io.ReadAll(io.LimitReader(report, maxReport))
	if string(text) == serving {
		return nil
	}
	if err != nil {
		p.kill(syscall.SIGKILL)
		text = fmt.Append(nil, "it did not serve within ", startTimeout)
	}
	status := p.awaitExit()
	if len(text) == 0 {
		return fmt.Errorf("exit status %d; the supervisor's log may say why", status)
	}
	return fmt.Errorf("%s", text)
}

// awaitExit waits until there is no child, and returns the last one's status.
func (p *parent) awaitExit() (status int) {
	for overdue := time.After(stopTimeout); p.pid != 0; {
		select {
		case <-overdue:
			p.kill(syscall.SIGKILL)
		case <-p.exits:
			ended, _ := p.reap()
			status = statusOf(ended)
		}
	}
	return status
}
