package daemon

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/sandbox/work"
)

const (
	// runsVariable names the directory that holds each run's state. The default is
	// not a temporary directory, since those are often granted to workloads.
	runsVariable = "CORDON_STANDALONE_DIR"
	runPrefix    = "cordon-run-"
	keptPrefix   = "cordon-kept-"
	// scopedVariable is set once systemd has been asked for a cgroup.
	scopedVariable = "CORDON_STANDALONE_SCOPED"
)

// Standalone is a supervisor for one client, which is its parent. It writes its
// socket's path to announce, serves until lifeline ends, and removes all that
// it made. The kernel ends the lifeline however the client dies.
func Standalone(config string, lifeline io.Reader, announce io.Writer, log *slog.Logger) (err error) {
	// Run stops catching signals before the clean-up here has been done.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGPIPE)
	own, err := cgroup.Own()
	if err != nil {
		return err
	}
	if err := Sweep(); err != nil {
		log.Warn("an earlier run has left something behind", "error", err)
	}
	if err := enterScope(own); err != nil {
		return err
	}
	giveBack, err := own.Borrow()
	if err != nil {
		return fmt.Errorf("cgroups: %w", err)
	}
	defer func() { err = errors.Join(err, giveBack()) }()
	run, err := claimRun()
	if err != nil {
		return fmt.Errorf("%w; set %s to a directory that root can write to", err, runsVariable)
	}
	defer func() { err = errors.Join(err, removeRun(run, own)) }()

	opts := Options{Socket: filepath.Join(run.Name(), "socket"), StateDir: run.Name(), Config: config, Transient: true}
	opts.Ready = func() {
		// A client that has gone is noticed on the lifeline.
		_, _ = fmt.Fprintln(announce, opts.Socket)
		// This goroutine ends with the process.
		go func() {
			_, _ = io.Copy(io.Discard, lifeline)
			_ = unix.Kill(os.Getpid(), unix.SIGTERM)
		}()
	}
	return Run(opts, log)
}

// enterScope starts this process again in a cgroup of its own, if its present one
// is systemd's to arrange. Systemd removes the new one when it is empty.
func enterScope(own cgroup.Group) error {
	occupied, err := own.Occupied()
	if err != nil || !occupied || os.Getenv(scopedVariable) != "" || !underSystemd() {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	program, err := exec.LookPath("systemd-run")
	if err == nil {
		argv := []string{program, "--scope", "--quiet", "--collect", "--property=Delegate=yes", "--description=Cordon standalone run", "--", self}
		err = syscall.Exec(program, append(argv, os.Args[1:]...), append(os.Environ(), scopedVariable+"=1"))
	}
	return fmt.Errorf("ask systemd for a cgroup: %w", err)
}

// underSystemd reports whether systemd runs this host. It also looks at PID 1,
// since a systemd in another pid namespace
// would take this process's id for that of some other process.
func underSystemd() bool {
	_, err := os.Stat("/run/systemd/system")
	name, _ := os.ReadFile("/proc/1/comm")
	return err == nil && string(name) == "systemd\n"
}

func runsDir() (string, error) { return filepath.Abs(cmp.Or(os.Getenv(runsVariable), "/var/lib")) }

// claimRun makes a run's state directory, and returns it locked so that Sweep leaves it alone.
func claimRun() (*os.File, error) {
	parent, err := runsDir()
	if err != nil {
		return nil, err
	}
	for {
		dir, err := os.MkdirTemp(parent, runPrefix)
		if err != nil {
			return nil, err
		}
		// Another run's sweep may come between the two steps.
		if run, err := lockRun(dir); run != nil || err != nil {
			return run, err
		}
	}
}

// lockRun opens and locks a run's directory. It returns nil if dir is in use or has gone.
func lockRun(dir string) (*os.File, error) {
	run, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err = unix.Flock(int(run.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		err = unix.Lstat(dir, &stat)
	}
	switch {
	case errors.Is(err, unix.EWOULDBLOCK), errors.Is(err, unix.ENOENT):
		return nil, run.Close()
	case err == nil && (stat.Uid != 0 || stat.Mode&0o077 != 0):
		err = errors.New("it is not root's alone")
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", dir, err), run.Close())
	}
	return run, nil
}

// Sweep removes what standalone supervisors left when they were killed. Of their
// cgroups it finds those beneath its own; others go with the job that had them.
func Sweep() error {
	own, err := cgroup.Own()
	if err != nil {
		return err
	}
	parent, err := runsDir()
	if err != nil {
		return err
	}
	// A directory that cannot be read holds no run, as claimRun will report.
	entries, _ := os.ReadDir(parent)
	var errs []error
	for _, entry := range entries {
		if number, ok := strings.CutPrefix(entry.Name(), runPrefix); !ok || number == "" || strings.Trim(number, "0123456789") != "" {
			continue
		}
		run, err := lockRun(filepath.Join(parent, entry.Name()))
		if run != nil {
			err = removeRun(run, own)
		}
		errs = append(errs, err)
	}
	return errors.Join(append(errs, own.GiveBack())...)
}

// removeRun removes a locked run's cgroups and state directory. A directory with held files, or
// with commits that were not handed back, is renamed instead. Only the commits make that an error.
func removeRun(run *os.File, own cgroup.Group) error {
	defer run.Close()
	dir := run.Name()
	state, err := lockState(dir)
	if err != nil {
		return err
	}
	defer state.Close()
	ctx, cancel := context.WithTimeout(context.Background(), teardownTimeout)
	defer cancel()
	// In a read-only tree, removing even what is not there fails.
	if group := own.Child("cordon-" + state.instance); group.Exists() {
		if err := group.Destroy(ctx); err != nil {
			return err
		}
	}
	ids, held := work.KeptCommits(dir), work.KeptChanges(dir)
	if len(ids)+len(held) == 0 {
		return work.RemoveState(dir)
	}
	kept := filepath.Join(filepath.Dir(dir), keptPrefix+strings.TrimPrefix(filepath.Base(dir), runPrefix))
	if err := os.Rename(dir, kept); err != nil {
		return err
	}
	if len(ids) == 0 {
		// This bypasses the log, since the client passes it on to the user.
		fmt.Fprintln(os.Stderr, withAdviceLine("the held files are kept in %s; to review them, start `supervisor --state-dir %[1]s --socket %[1]s/socket` as root, "+
			"and %w; otherwise remove the directory", kept, advice.New(advice.Connect, "connect to "+kept+"/socket", advice.Values{"socket": kept + "/socket"})))
		return nil
	}
	export := advice.New(advice.CallMethod, "ExportGit for "+ids[0], advice.Values{"method": "ExportGit", "sandbox": ids[0], "socket": kept + "/socket"})
	return withAdviceLine("the sandbox's commits were not handed back, and are kept in %s; as root, start "+
		"`supervisor --state-dir %[1]s --socket %[1]s/socket`, run %w, and remove the directory", kept, export)
}

// withAdviceLine formats a message, and writes its advice to stderr as a line of JSON,
// since the client is no longer connected.
func withAdviceLine(format string, args ...any) error {
	m := advice.Sprintf(format, args...)
	_ = json.NewEncoder(os.Stderr).Encode(m.Advice) // The message is whole without it.
	return m
}
