package detach

import "sync/atomic"

// A Runner is the runner's link to its holder.
type Runner struct {
	holder *link
	ended  atomic.Bool
}

// AsRunner returns the Runner if this process was started as one, and otherwise nil.
func AsRunner() (*Runner, error) {
	holder, err := inherited(runnerRole)
	if holder == nil {
		return nil, err
	}
	return &Runner{holder: holder}, nil
}

// Started says that the command is about to start. From then on the run outlives its terminal.
func (r *Runner) Started(sandbox string) { r.holder.send(message{Sandbox: sandbox}) }

// Detach makes the terminal leave.
func (r *Runner) Detach() { r.holder.send(message{Detach: "detached"}) }

// Suspend hands the terminal back to the user's shell, and returns when the shell continues
// the job, or the terminal has gone.
func (r *Runner) Suspend() {
	r.holder.send(message{Suspend: true})
	_, _ = r.holder.receive() // If the holder has died, the runner gets SIGHUP.
}

// Ended says that the command has ended, so that supctl's messages from now on are the run's report.
func (r *Runner) Ended() { r.ended.Store(true) }

// Said takes one of supctl's messages, and gives it to the holder if it is part of the report.
func (r *Runner) Said(line string) {
	if r.ended.Load() {
		r.holder.send(message{Said: line + "\n"})
	}
}
