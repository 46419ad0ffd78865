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

// Launch is supctl launch, which must succeed. The sandbox ends with the
// supervisor at the latest.
func (c Caller) Launch(flags ...string) Sandbox {
	c.t.Helper()
	return c.Sandbox(c.Supctl(append([]string{"launch"}, flags...)...).OK())
}

// Sandbox names an existing sandbox, to be used as this caller.
func (c Caller) Sandbox(id string) Sandbox { return Sandbox{ID: id, caller: c} }

// List is supctl ls.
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

// Exec runs a command inside.
func (s Sandbox) Exec(argv ...string) Result {
	s.caller.t.Helper()
	return s.Supctl("exec", append([]string{"--"}, argv...)...)
}

// Sh runs a shell script inside, with the given flags of exec.
func (s Sandbox) Sh(script string, flags ...string) Result {
	s.caller.t.Helper()
	return s.Supctl("exec", slices.Concat(flags, []string{"--", "sh", "-c", script})...)
}

// Teardown must succeed.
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

// Inspect is supctl inspect.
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

// Counters is supctl counters.
func (s Sandbox) Counters() *cordonv1.Counters {
	s.caller.t.Helper()
	return JSON[cordonv1.Counters](s.Supctl("counters", "-o", "json"))
}

// HostCounters picks one host's counters. If it has none the result is nil, whose
// getters return zero.
func HostCounters(counters *cordonv1.Counters, host string) *cordonv1.HostCounters {
	for _, entry := range counters.GetHosts() {
		if entry.GetHost() == host {
			return entry
		}
	}
	return nil
}

// Events is supctl events.
func (s Sandbox) Events() []*cordonv1.Event {
	s.caller.t.Helper()
	var events []*cordonv1.Event
	for line := range strings.Lines(s.Supctl("events", "-o", "json").OK()) {
		events = append(events, Decode[cordonv1.Event](s.caller.t, line))
	}
	return events
}

// AwaitEvent waits for an event of the given type, and about host unless that is
// empty. It returns the first.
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
