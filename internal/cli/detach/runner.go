package detach

import "sync/atomic"

// A Runner is the runner's link to its holder.
type Runner struct {
	holder *link
	ended  atomic.Bool
	// resumed receives at the end of a suspension, and is closed if the holder dies.
	resumed chan struct{}
}

// AsRunner returns the Runner if this process was started as one, and otherwise nil.
func AsRunner() (*Runner, error) {
	holder, err := inherited(runnerRole)
	if holder == nil {
		return nil, err
	}
	return &Runner{holder: holder, resumed: make(chan struct{}, 1)}, nil
}

// Started says that the command is about to start. From then on the run outlives its terminal, and
// repaint is called whenever a terminal has attached that cannot be shown the whole screen.
func (r *Runner) Started(sandbox string, repaint func()) {
	r.holder.send(message{Sandbox: sandbox})
	// This ends with the process.
	go func() {
		defer close(r.resumed)
		for m, err := r.holder.receive(); err == nil; m, err = r.holder.receive() {
			if m.Repaint {
				repaint()
			} else if m.Suspend {
				r.resumed <- struct{}{}
			}
		}
	}()
}

// Detach makes the terminal leave.
func (r *Runner) Detach() { r.holder.send(message{Detach: "detached"}) }

// Suspend hands the terminal back to the user's shell, and returns when the shell continues
// the job, or the terminal has gone.
func (r *Runner) Suspend() {
	r.holder.send(message{Suspend: true})
	<-r.resumed
}

// Ended says that the command has ended, so that supctl's messages from now on are the run's report.
func (r *Runner) Ended() { r.ended.Store(true) }

// Said takes one of supctl's messages, and gives it to the holder if it is part of the report.
func (r *Runner) Said(line string) {
	if r.ended.Load() {
		r.holder.send(message{Said: line + "\n"})
	}
}
