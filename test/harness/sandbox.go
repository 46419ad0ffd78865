package harness

import (
	"fmt"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// Sandbox is a sandbox as one caller sees it through supctl.
type Sandbox struct {
	ID     string
	caller Caller
}

// Launch runs supctl launch, and ends the test if that fails. A sandbox that the test
// leaves running is removed when the supervisor stops.
func (c Caller) Launch(flags ...string) Sandbox {
	c.t.Helper()
	return c.Sandbox(c.Supctl(append([]string{"launch"}, flags...)...).OK())
}

// Sandbox returns a handle through which this caller uses an existing sandbox.
func (c Caller) Sandbox(id string) Sandbox { return Sandbox{ID: id, caller: c} }

// List returns the sandboxes that supctl ls prints.
func (c Caller) List(flags ...string) []*cordonv1.Sandbox {
	c.t.Helper()
	return JSON[cordonv1.ListResponse](c.Supctl(append([]string{"ls", "-o", "json"}, flags...)...)).GetSandboxes()
}

// Supctl runs supctl VERB ID ARGS.
func (s Sandbox) Supctl(verb string, args ...string) Result {
	s.caller.t.Helper()
	return s.Background(verb, args...).Wait()
}

// Background starts supctl VERB ID ARGS.
func (s Sandbox) Background(verb string, args ...string) *Process {
	s.caller.t.Helper()
	return s.caller.Background(append([]string{verb, s.ID}, args...)...)
}

// Exec runs a command in the sandbox.
func (s Sandbox) Exec(argv ...string) Result {
	s.caller.t.Helper()
	return s.Supctl("exec", append([]string{"--"}, argv...)...)
}

// Sh runs a shell script in the sandbox, with the given flags of supctl exec.
func (s Sandbox) Sh(script string, flags ...string) Result {
	s.caller.t.Helper()
	return s.Supctl("exec", slices.Concat(flags, []string{"--", "sh", "-c", script})...)
}

// Teardown runs supctl teardown, and ends the test if that fails.
func (s Sandbox) Teardown() {
	s.caller.t.Helper()
	s.Supctl("teardown").OK()
}

// Inspection is what supctl inspect prints.
type Inspection struct {
	Sandbox   *cordonv1.Sandbox
	Usage     *cordonv1.Usage
	Isolation *cordonv1.Isolation
}

// Inspect returns what supctl inspect prints.
func (s Sandbox) Inspect() Inspection {
	t := s.caller.t
	t.Helper()
	text := s.Supctl("inspect", "-o", "json").OK()
	return Inspection{
		Sandbox:   Decode[cordonv1.Sandbox](t, JSONMember(t, text, "sandbox")),
		Usage:     Decode[cordonv1.Usage](t, JSONMember(t, text, "usage")),
		Isolation: Decode[cordonv1.Isolation](t, JSONMember(t, text, "isolation")),
	}
}

// Counters returns what supctl counters prints.
func (s Sandbox) Counters() *cordonv1.Counters {
	s.caller.t.Helper()
	return JSON[cordonv1.Counters](s.Supctl("counters", "-o", "json"))
}

// HostCounters returns the counters for one host, or nil if there are none. The
// getters of nil return zero.
func HostCounters(counters *cordonv1.Counters, host string) *cordonv1.HostCounters {
	for _, entry := range counters.GetHosts() {
		if entry.GetHost() == host {
			return entry
		}
	}
	return nil
}

// Events returns the events that supctl events prints.
func (s Sandbox) Events() []*cordonv1.Event {
	s.caller.t.Helper()
	var events []*cordonv1.Event
	for line := range strings.Lines(s.Supctl("events", "-o", "json").OK()) {
		events = append(events, Decode[cordonv1.Event](s.caller.t, line))
	}
	return events
}

// AwaitEvent waits for an event of the given type, and returns the first one. Unless
// host is empty, the event must be about that host.
func (s Sandbox) AwaitEvent(kind cordonv1.EventType, host string) *cordonv1.Event {
	s.caller.t.Helper()
	var events []*cordonv1.Event
	var i int
	await(s.caller.t, func() string { return fmt.Sprintf("%v %s among %v", kind, host, events) }, func() bool {
		events = s.Events()
		i = slices.IndexFunc(events, func(e *cordonv1.Event) bool {
			return e.GetType() == kind && (host == "" || e.GetHost() == host)
		})
		return i >= 0
	})
	return events[i]
}
