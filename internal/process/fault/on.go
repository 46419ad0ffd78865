//go:build faults

package fault

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"
)

// dirVariable names a directory that a test shares with the supervisor:
//
//	trace               gets a line "PHASE: STEP" for each point that is reached
//	fail PHASE: STEP    makes that point fail, once
//	kill PHASE: STEP    makes the supervisor die there, once
//	goroutines          gets the number of goroutines at each SIGUSR2
const dirVariable = "CORDON_FAULTS"

func init() {
	if os.Getenv(dirVariable) == "" {
		return
	}
	asked := make(chan os.Signal, 1)
	signal.Notify(asked, syscall.SIGUSR2)
	go func() {
		for range asked {
			note("goroutines", fmt.Sprint(runtime.NumGoroutine()))
		}
	}()
}

// At marks a fault point, named by a phase and a step. It returns an error there, or kills the
// process, if a test has asked for that.
func At(phase, step string) error {
	dir, point := os.Getenv(dirVariable), phase+": "+step
	if dir == "" {
		return nil
	}
	note("trace", point)
	if os.Remove(dir+"/kill "+point) == nil {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
	if os.Remove(dir+"/fail "+point) == nil {
		return errors.New("injected fault")
	}
	return nil
}

func note(name, line string) {
	if file, err := os.OpenFile(os.Getenv(dirVariable)+"/"+name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err == nil {
		_, _ = fmt.Fprintln(file, line)
		_ = file.Close()
	}
}
