package seccomp

import (
	"errors"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/testenv"
)

func archProbes() map[string]probe {
	return map[string]probe{
		"chmod setuid":      {asWorkload, unix.EPERM, callingOnFile(unix.SYS_CHMOD, "f", 0o4700)},
		"chmod plain":       {asWorkload, 0, callingOnFile(unix.SYS_CHMOD, "f", 0o755)},
		"creat setgid":      {asWorkload, unix.EPERM, calling(unix.SYS_CREAT, "f", 0o2700)},
		"mknod setuid":      {asWorkload, unix.EPERM, calling(unix.SYS_MKNOD, "f", unix.S_IFREG|0o4700)},
		"open setuid":       {asWorkload, unix.EPERM, calling(unix.SYS_OPEN, "f", unix.O_CREAT, 0o4700)},
		"open plain":        {asWorkload, 0, calling(unix.SYS_OPEN, "f", unix.O_CREAT, 0o755)},
		"open, unused mode": {asWorkload, 0, callingOnFile(unix.SYS_OPEN, "f", unix.O_RDONLY, -1)},
	}
}

func TestI386CallKillsTheProcess(t *testing.T) {
	program := filepath.Join(t.TempDir(), "i386")
	output(t, exec.CommandContext(t.Context(), testenv.RequireTool(t, "gcc"), "-o", program, "testdata/i386.c"))
	if err := child(t, unfiltered, "exec", program).Run(); err != nil {
		testenv.Unavailable(t, "needs a kernel with i386 emulation: %v", err)
	}
	var exit *exec.ExitError
	err := child(t, asWorkload, "exec", program).Run()
	if !errors.As(err, &exit) {
		t.Fatalf("got %v, want death by SIGSYS", err)
	}
	if status, ok := exit.Sys().(syscall.WaitStatus); !ok || status.Signal() != unix.SIGSYS {
		t.Errorf("got %v, want death by SIGSYS", err)
	}
}
