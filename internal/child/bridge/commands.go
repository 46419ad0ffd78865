package bridge

import (
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/mux"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	// A command's last output waits widenAfter for its reader. Its pipes then grow to
	// widePipe, which holds all that can be on its way, so that its end can be reported.
	widenAfter = 50 * time.Millisecond
	widePipe   = 1 << 20
	// killedPatience is how long the last output of a command that was killed waits for its reader.
	killedPatience = time.Second
)

// command is what the bridge holds of a command until the supervisor has stored its result.
// The caller of each method in this file holds bridge.mu.
type command struct {
	// reply leads to the latest supervisor, and reports has all that any has been told.
	reply   *ipc.Conn
	reports []guestmsg.Report
	streams [3]stream
	// copying counts the outputs that are not over.
	copying  int
	deadline *time.Timer
	// exit is the guest's report, from when it comes. over is set when the last report has been passed on.
	exit                  *guestmsg.Report
	started, killed, over bool
}

func (c *command) report(r guestmsg.Report) {
	c.reports = append(c.reports, r)
	_ = c.reply.Send(r) // The next supervisor will recall it.
}

// after runs fn later, with the lock.
func (b *bridge) after(wait time.Duration, fn func()) *time.Timer {
	return time.AfterFunc(wait, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		fn()
	})
}

func (b *bridge) start(req guestmsg.Request, reply *ipc.Conn, streams [3]stream) {
	c := &command{reply: reply, streams: streams}
	b.commands[req.ID] = c
	if input := streams[0]; input.file != nil {
		go func() {
			// Closing the pipe tells the supervisor that the command takes no more.
			defer input.close()
			_ = input.channel.From(input.file)
		}()
	}
	for _, output := range streams[1:] {
		if output.file != nil {
			c.copying++
			go b.copyOutput(c, output)
		}
	}
	if deadline := req.Program.Deadline; deadline != 0 {
		c.deadline = b.after(deadline.Sub(initmsg.Now()), func() {
			if c.exit == nil && !c.over {
				c.killed = true
				c.report(guestmsg.Report{Kind: guestmsg.Overdue})
				b.guest.Send(guestmsg.Request{Op: guestmsg.Kill, ID: req.ID})
			}
		})
	}
}

// copyOutput runs without the lock.
func (b *bridge) copyOutput(c *command, output stream) {
	_ = output.channel.To(output.file) // If either end has failed, there is no more to be had.
	output.close()
	b.mu.Lock()
	defer b.mu.Unlock()
	if c.copying--; c.copying == 0 {
		c.reportExit()
	}
}

// progress takes each of a command's reports once, in their order.
func (b *bridge) progress(c *command, r guestmsg.Report) {
	switch {
	case c.over || c.exit != nil:
	case !c.started && r.Kind == guestmsg.Started:
		c.started = true
		c.report(guestmsg.Report{Kind: r.Kind, Number: r.Number})
	case !c.started && r.Kind == guestmsg.Failed:
		c.over = true
		c.report(guestmsg.Report{Kind: r.Kind, Number: r.Number, Text: r.Text})
	case c.started && r.Kind == guestmsg.Exited:
		c.exit = &guestmsg.Report{Kind: r.Kind, Number: r.Number, Usage: r.Usage, At: initmsg.Now()}
		if c.copying == 0 {
			c.reportExit()
			return
		}
		b.after(widenAfter, c.widen)
		if c.killed {
			b.after(killedPatience, c.reportExit)
		}
	}
}

func (c *command) reportExit() {
	if c.exit != nil && !c.over {
		c.over = true
		c.report(*c.exit)
	}
}

func (c *command) widen() {
	for _, output := range c.streams[1:] {
		if output.file != nil {
			// If it fails, the report waits for the reader.
			_ = mux.Control(output.file, func(fd int) error {
				_, err := unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, widePipe)
				return os.NewSyscallError("fcntl", err)
			})
		}
	}
}

func (b *bridge) killed(id uint64) {
	if c := b.commands[id]; c != nil {
		if c.killed = true; c.exit != nil {
			b.after(killedPatience, c.reportExit)
		}
	}
}

func (b *bridge) recall(id uint64, reply *ipc.Conn) {
	c := b.commands[id]
	if c == nil {
		_, _ = reply.Send(guestmsg.Report{Kind: guestmsg.Unknown}), reply.Close()
		return
	}
	_ = c.reply.Close()
	c.reply = reply
	for _, r := range slices.Concat([]guestmsg.Report{{Kind: guestmsg.Done}}, c.reports) {
		_ = reply.Send(r) // The next supervisor will ask again.
	}
}

func (b *bridge) forget(id uint64) {
	c := b.commands[id]
	if c == nil {
		return
	}
	delete(b.commands, id)
	if c.over = true; c.deadline != nil {
		c.deadline.Stop()
	}
	_ = c.reply.Close()
	for _, s := range c.streams {
		go s.close() // It waits while the guest is frozen.
	}
}

func (b *bridge) retain(ids []uint64) {
	for id := range b.commands {
		if !slices.Contains(ids, id) {
			b.forget(id)
		}
	}
}
