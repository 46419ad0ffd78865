package sandbox

import (
	"context"
	"errors"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/test/testenv"
)

var errInjected = errors.New("injected")

func fail() error { return errInjected }

// undone are the steps of a teardown that the machine sees, but for the last.
var undone = []string{"Stop", "network.Close", "Release"}

func launchOn(t *testing.T, m *Manager, sp spec.Spec) *Sandbox {
	t.Helper()
	s, err := m.Launch(t.Context(), me(), sp, LaunchOptions{Client: context.Background()})
	must(t, err)
	return s
}

func program(name string) spec.Command { return spec.Command{Argv: [][]byte{[]byte(name)}} }

func wantReason(t *testing.T, err error, reason errdefs.Reason, text string) {
	t.Helper()
	if errdefs.ReasonOf(err) != reason || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v (%s), want %s with %q", err, errdefs.ReasonOf(err), reason, text)
	}
}

func awaitEnd(t *testing.T, s *Sandbox, reason events.Reason, text string) {
	t.Helper()
	testenv.Eventually(t, "the sandbox to end", func() bool { return s.currentState() >= Ended })
	if last := s.events.Last(); last.Type != events.Ended || last.Reason != reason || !strings.Contains(s.Info().EndMessage, text) {
		t.Errorf("it ended with %+v, want %s with %q", last, reason, text)
	}
}

// wantNothingHeld checks the quotas, and the records on disk.
func wantNothingHeld(t *testing.T, m *Manager) {
	t.Helper()
	uid := me().UID
	records, _, err := m.host.Records.Load()
	must(t, err)
	if stored, commands, descriptors := m.records.StoredBy(uid), m.quotas.Commands.Add(uid, 0), m.quotas.Descriptors.Add(uid, 0); stored+commands+descriptors+len(records) != 0 {
		t.Errorf("%d bytes, %d commands and %d descriptors are counted, and %d records are on disk", stored, commands, descriptors, len(records))
	}
}

func TestSandboxRunsACommandAndIsTornDownInOrder(t *testing.T) {
	k := newMachine(t)
	m := k.start("{}")
	s := launchOn(t, m, spec.Spec{Env: map[string]string{"KEY": "secret"}})
	attachment, err := s.Exec(t.Context(), program("hello"))
	must(t, err)
	var out strings.Builder
	if result := attachment.Collect(&out, &out); result.ExitCode != 3 || out.String() != "hello" || !m.IsInside(7) {
		t.Errorf("got %+v and %q", result, &out)
	}

	must(t, s.Teardown(t.Context()))
	if got := k.take(undone...); got != "Stop network.Close Release" {
		t.Errorf("the teardown was: %s", got)
	}
	counters, err := s.Counters(t.Context())
	if info := s.Info(); err != nil || counters.RefusedBytes != 42 || info.State != Ended || info.Spec.Env["KEY"] != "" {
		t.Errorf("afterwards it is %+v, with %+v: %v", info, counters, err)
	}
	_, err = s.Exec(t.Context(), program("hello"))
	wantReason(t, err, errdefs.SandboxNotRunning, "it was torn down")
	wantNothingHeld(t, m)
}

func TestLaunchThatFailsAtAnyStepUndoesWhatItMadeAndFreesItsName(t *testing.T) {
	k := newMachine(t)
	m := k.start("per_caller: {sandboxes: 1}")
	for _, step := range []string{"Start", "network.New", "Configure", "Connect", "Limit", "Ready", "network.Keep", "Save"} {
		k.on(step, fail)
		_, err := m.Launch(t.Context(), me(), spec.Spec{Name: "dev"}, LaunchOptions{})
		wantReason(t, err, errdefs.LaunchFailed, "injected")
		want := "Stop network.Close Release"
		if step == "Start" || step == "network.New" {
			want = "Stop Release"
		}
		if got := k.take(undone...); got != want || len(m.List(me())) > 0 {
			t.Errorf("after %s failed: %s, with %d listed", step, got, len(m.List(me())))
		}
		wantNothingHeld(t, m)
		k.on(step, nil)
	}
	launchOn(t, m, spec.Spec{Name: "dev"})
}

func TestLaunchThatTheHostCannotDoSaysSo(t *testing.T) {
	k := newMachine(t)
	k.on("Start", func() error { return unix.EPERM })
	_, err := k.start("{}").Launch(t.Context(), me(), spec.Spec{}, LaunchOptions{})
	wantReason(t, err, errdefs.HostUnsupported, "cannot start init")
}

func TestRefusedOrRepeatedLaunchReturnsItsInstance(t *testing.T) {
	k := newMachine(t)
	m := k.start("per_caller: {sandboxes: 1}")
	once := LaunchOptions{RequestID: "once"}
	first, err := m.Launch(t.Context(), me(), spec.Spec{}, once)
	must(t, err)
	if again, err := m.Launch(t.Context(), me(), spec.Spec{}, once); again != first {
		t.Errorf("the repeat got another sandbox: %v", err)
	}
	_, err = m.Launch(t.Context(), me(), spec.Spec{}, LaunchOptions{})
	wantReason(t, err, errdefs.QuotaExceeded, "per_caller.sandboxes")
	if got := k.take("Start", "Return"); got != "Start Return Return" {
		t.Errorf("the instances were: %s", got)
	}
}

func TestTeardownDuringALaunchStopsItAtTheNextStep(t *testing.T) {
	k := newMachine(t)
	m := k.start("{}")
	k.on("Connect", func() error {
		m.List(me())[0].end(events.TornDown, "it was torn down")
		return nil
	})
	_, err := m.Launch(t.Context(), me(), spec.Spec{}, LaunchOptions{})
	wantReason(t, err, errdefs.SandboxNotRunning, "was ended while it was starting")
	if got := k.take(append(undone, "Limit", "Save")...); got != "Stop network.Close Release" {
		t.Errorf("after the teardown: %s", got)
	}
	wantNothingHeld(t, m)
}

func TestLaunchThatIsEndedAtItsLastStepIsStillAFailureAfterARestart(t *testing.T) {
	k := newMachine(t)
	m, die := k.startDoomed()
	k.on("Save", func() error {
		m.List(me())[0].end(events.TornDown, "it was torn down")
		return nil
	})
	s, err := m.Launch(t.Context(), me(), spec.Spec{}, LaunchOptions{NoWait: true})
	must(t, errors.Join(err, s.WaitStarted(t.Context())))
	die()
	if s, err = k.start("{}").Find(me(), s.id); err != nil || s.Info().State != Failed {
		t.Errorf("it is %+v: %v", s.Info(), err)
	}
}

func TestTeardownStopsAtAStepThatFailsAndGoesOnFromThere(t *testing.T) {
	k := newMachine(t)
	m := k.start("{}")
	s := launchOn(t, m, spec.Spec{Name: "dev"})
	k.on("network.Close", fail)
	wantReason(t, s.Teardown(t.Context()), errdefs.TeardownIncomplete, "cannot remove the network: injected")
	_, err := m.Launch(t.Context(), me(), spec.Spec{Name: "dev"}, LaunchOptions{})
	wantReason(t, err, errdefs.AlreadyExists, "is the name of sandbox")

	k.on("network.Close", nil)
	must(t, s.Teardown(t.Context()))
	if got := k.take(undone...); got != "Stop network.Close network.Close Release" {
		t.Errorf("the tries were: %s", got)
	}
	wantNothingHeld(t, m)
}

func TestSandboxEndsWithItsInstanceAndItsCommandsSaySo(t *testing.T) {
	k := newMachine(t)
	m := k.start("{}")
	s := launchOn(t, m, spec.Spec{})
	attachment, err := s.Exec(t.Context(), program("sleep"))
	must(t, err)
	k.instance(s.id).die(backend.ErrDied)
	var out strings.Builder
	if result := attachment.Collect(&out, &out); result.ExitCode != 137 || !strings.Contains(result.Message, "init has died") {
		t.Errorf("got %+v", result)
	}
	awaitEnd(t, s, events.InitDied, "init has died")
	wantNothingHeld(t, m)
}

func TestNoCommandStartsWhilePausedOrUnconfined(t *testing.T) {
	k := newMachine(t)
	s := launchOn(t, k.start("{}"), spec.Spec{})
	exec := func() error {
		attachment, err := s.Exec(t.Context(), program("true"))
		if err == nil {
			attachment.Close()
		}
		return err
	}
	must(t, s.SetPaused(t.Context(), true))
	wantReason(t, exec(), errdefs.SandboxNotRunning, "is paused")
	must(t, errors.Join(s.SetPaused(t.Context(), false), exec()))

	k.on("MayBeUnconfined", fail)
	k.on("Inspect", fail)
	wantReason(t, exec(), errdefs.SandboxNotRunning, "may not be confined: injected")
	// The verdict stands until a report clears it.
	k.on("MayBeUnconfined", nil)
	wantReason(t, exec(), errdefs.SandboxNotRunning, "may not be confined")
	k.on("Inspect", nil)
	must(t, exec())
}

func TestPolicyThatCannotBeAppliedEndsTheSandbox(t *testing.T) {
	k := newMachine(t)
	m := k.start("{}")
	s := launchOn(t, m, spec.Spec{})
	if m.Reload(t.Context(), m.Config()); s.life.Err() != nil {
		t.Fatal("a reload that worked ended it")
	}
	k.on("network.SetOperator", fail)
	m.Reload(t.Context(), m.Config())
	awaitEnd(t, s, events.Reloaded, "injected")
}

// leaveRunning has a supervisor launch a paused sandbox with a command in it, and die.
func leaveRunning(t *testing.T, k *machine) (id string) {
	t.Helper()
	m, die := k.startDoomed()
	s := launchOn(t, m, spec.Spec{Name: "dev"})
	attachment, err := s.Start(t.Context(), program("sleep"), command.StartOptions{Detached: true})
	must(t, err)
	attachment.Close()
	s.noticef("mind the gap")
	must(t, s.SetPaused(t.Context(), true))
	die()
	k.take()
	return s.id
}

func TestNextSupervisorAdoptsASandboxAsItWas(t *testing.T) {
	k := newMachine(t)
	id := leaveRunning(t, k)
	m := k.start("{}")
	s, err := m.Find(me(), "dev")
	must(t, err)
	info, commands := s.Info(), s.Commands()
	if info.ID != id || info.State != Paused || len(info.Notices) != 1 || len(commands) != 1 || commands[0].Info().Result != nil || !m.IsInside(7) {
		t.Errorf("it is %+v, with the commands %+v", info, commands)
	}
	if got := k.take("network.Adopt", "Adopt", "Freeze", "Thaw", "Recall", "network.SetOperator"); got != "network.Adopt Adopt Freeze Recall network.SetOperator" {
		t.Errorf("the adoption was: %s", got)
	}
	must(t, s.Teardown(t.Context()))
	if got := k.take(undone...); got != "Stop network.Close Release" {
		t.Errorf("the teardown was: %s", got)
	}
	testenv.Eventually(t, "the command's quota", func() bool {
		return m.quotas.Commands.Add(me().UID, 0) == 0 && m.quotas.Descriptors.Add(me().UID, 0) == 0
	})
	wantNothingHeld(t, m)
}

func TestAdoptionThatFailsAtAnyStepIsUndoneLikeALaunch(t *testing.T) {
	for step, want := range map[string]string{
		"network.Adopt": "KillAll Stop Release", "Adopt": "KillAll Stop network.Close Release",
		"Freeze": "KillAll Stop network.Close Release", "Recall": "KillAll Stop network.Close Release",
	} {
		t.Run(step, func(t *testing.T) {
			k := newMachine(t)
			id := leaveRunning(t, k)
			k.on(step, fail)
			s, err := k.start("{}").Find(me(), id)
			must(t, err)
			awaitEnd(t, s, events.NotAdopted, "injected")
			if got := k.take(append(undone, "KillAll")...); got != want {
				t.Errorf("the teardown was: %s", got)
			}
			if result := s.Commands()[0].Info().Result; result == nil || result.ExitCode != 137 {
				t.Errorf("the command's result is %+v", result)
			}
		})
	}
}

func TestSandboxWhoseKeeperWasLostIsListedWithTheReason(t *testing.T) {
	k := newMachine(t)
	id := leaveRunning(t, k)
	must(t, k.open("{}").host.Keeper.Close())
	m := k.start("{}")
	s, err := m.Find(me(), id)
	must(t, err)
	awaitEnd(t, s, events.NotAdopted, "the supervisor and its keeper both died")
	wantNothingHeld(t, m)
}
