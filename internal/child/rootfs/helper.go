package rootfs

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
)

// BuildForHelper is Build for a helper that runs one of the host's programs. Its /etc has only
// what a program needs to start, so it has none of the host's settings, and nothing to redact.
func BuildForHelper(plan rootplan.Plan, files ipc.Files) error {
	var host *exposer
	return runSteps([]step{
		// First, or every later mount would propagate to the host.
		{"make mounts private", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") }},
		{"list the host's mounts", func() (err error) { host, err = newExposer(plan); return err }},
		{"take the user's groups", func() error { return unix.Setgroups(plan.Account.GIDs()) }},
		{"mount the root", func() error { return mountRoot(plan, files) }},
		{"mount the host's directories", func() error { return mountHost(plan, host) }},
		{"fill /etc", func() error { return fillHelperEtc(plan.Account) }},
		{"mount /dev", mountDev},
		{"mount /proc", mountProc},
		{"enter the root", pivot},
		{"leave out the credentials in the host's settings", func() error { return redactSettings(plan) }},
		{"set the host name", func() error { return unix.Sethostname([]byte(plan.Hostname)) }},
		{"attach mounts", func() error { return attachAll(plan, files) }},
	})
}

func fillHelperEtc(account rootplan.Account) (err error) {
	texts := accountFiles(account)
	texts["nsswitch.conf"] = "passwd: files\ngroup: files\nhosts: files\n"
	for _, name := range []string{"ld.so.cache", "ld-musl-x86_64.path", "ld-musl-aarch64.path", "localtime"} {
		if text, err := os.ReadFile("/etc/" + name); err == nil {
			texts[name] = string(text)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	for name, text := range texts {
		err = errors.Join(err, os.WriteFile(stage+"/etc/"+name, []byte(text), 0o644))
	}
	return err
}
