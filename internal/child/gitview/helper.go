// Package gitview gives a sandbox git directories of its own, made from the
// host's without their secrets, and hands new commits back.
//
// [Prepare], [Changed] and [Export] run in the supervisor, as root, and read
// nothing of a repository. Each starts a helper that gives up root before it
// does, and that reaches the host only through directories opened for it.
package gitview

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

const (
	role          = "cordon-git"
	maxReplyBytes = 1 << 20
	maxTextBytes  = 1024
)

// DirsPath is where a sandbox sees its git directories, each under its number.
const DirsPath = rootfs.RunDir + "/git/dirs"

// ObjectsPath is where a sandbox sees the host's objects of repository n.
func ObjectsPath(n int) string { return rootfs.RunDir + "/git/objects/" + strconv.Itoa(n) }

// Pointer is the content of a .git file that leads to repository n.
func Pointer(n int) string { return fmt.Sprintf("gitdir: %s/%d\n", DirsPath, n) }

// Helper says how a helper runs.
type Helper struct {
	User harden.Identity
	// Filter and CommandFilter are the seccomp programs of a workload.
	Filter, CommandFilter []byte
	// CgroupDir and CgroupTasks are as in reexec.Options.
	CgroupDir   *os.File   `json:"-"`
	CgroupTasks []*os.File `json:"-"`
}

// Store is where a sandbox's repositories are kept.
type Store struct {
	// Dirs holds the git directories, and is shown at DirsPath.
	Dirs *os.File
	// Bases holds the refs that each began with, and is never shown.
	Bases *os.File
	// Tree returns a detached mount of a directory in Dirs, or with "." of Dirs. The
	// descriptors may be of a mount that cannot be cloned. A helper has no Tree.
	Tree func(name string, writable bool) (*os.File, error)
}

// job is the first message to a helper. The two directories of a Store come with
// it, and then the task's own. A Prepare has those of its Dirs instead.
type job struct {
	Helper  Helper
	Prepare *Options    `json:",omitempty"`
	Changed int         `json:",omitempty"`
	Export  *exportTask `json:",omitempty"`
}

// reply is any message from a helper. One without Open is its last.
type reply struct {
	Open string `json:",omitempty"`
	// Read says that Open names a file, whose content is wanted.
	Read    bool     `json:",omitempty"`
	Error   string   `json:",omitempty"`
	View    View     `json:",omitzero"`
	Changed []int    `json:",omitempty"`
	Arrival *Arrival `json:",omitempty"`
}

// opened answers an Open. Unless it has an Error, a directory comes with it.
type opened struct {
	Handle  int
	Path    string
	Content []byte `json:",omitempty"`
	Error   string
	// Missing and Unshared say that the Error is for a path that does not exist, or
	// that the operator does not share.
	Missing, Unshared bool
}

// run starts a helper and returns its last reply. answer serves its requests.
func run(ctx context.Context, j job, files []*os.File, answer func(*ipc.Conn, reply) error) (reply, error) {
	opts := reexec.Options{
		Env: []string{"GOMAXPROCS=1"}, Limits: ipc.Limits{Bytes: maxReplyBytes},
		CgroupDir: j.Helper.CgroupDir, CgroupTasks: j.Helper.CgroupTasks,
	}
	if j.Export != nil {
		opts.Cloneflags = unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS
	}
	helper, err := reexec.Start(role, opts)
	if err != nil {
		return reply{}, err
	}
	defer helper.Stop() //nolint:errcheck // Its reply says how it went.
	defer context.AfterFunc(ctx, func() { _ = helper.Conn.Close() })()

	for err = helper.Conn.Send(j, files...); err == nil; {
		var r reply
		switch _, err = helper.Conn.Recv(&r); {
		case err != nil:
		case r.Error != "":
			return reply{}, errors.New(clip(r.Error))
		case r.Open == "":
			return r, nil
		case answer == nil:
			err = ipc.ErrProtocol
		default:
			err = answer(helper.Conn, r)
		}
	}
	if ctx.Err() != nil {
		return reply{}, context.Cause(ctx)
	}
	return reply{}, fmt.Errorf("the git helper ended without an answer: %w", err)
}

// clip makes a helper's text one short line.
func clip(text string) string {
	if len(text) > maxTextBytes {
		text = text[:maxTextBytes] + "..."
	}
	return strings.Join(strings.Fields(strings.ToValidUTF8(text, "?")), " ")
}

func init() { reexec.Main(role, serve) }

// serve is a helper's whole life.
func serve(supervisor *ipc.Conn) error {
	var j job
	files, err := supervisor.Recv(&j)
	if err != nil {
		return err
	}
	defer ipc.CloseAll(files)
	var r reply
	var store Store
	if j.Prepare == nil {
		store, files = Store{Dirs: files[0], Bases: files[1]}, files[2:]
	}
	switch err = confine(j, files); {
	case err != nil:
	case j.Prepare != nil:
		r.View, err = prepare(supervisor, *j.Prepare, files)
	case j.Export != nil:
		r.Arrival, err = export(*j.Export, store, files[0], files[1])
	default:
		r.Changed = changed(store, j.Changed)
	}
	if err != nil {
		r = reply{Error: clip(err.Error())}
	}
	return supervisor.Send(r)
}

func confine(j job, files []*os.File) error {
	if err := harden.AllowOOMKill(); err != nil {
		return err
	}
	if j.Export != nil {
		if err := j.Export.enterRoot(files[2:]); err != nil {
			return err
		}
	}
	unix.Umask(0o022)
	if err := harden.Drop(j.Helper.User, j.Helper.Filter); err != nil {
		return err
	}
	// On this thread alone, which is the one that starts git.
	program, err := harden.Fprog(j.Helper.CommandFilter)
	if err != nil {
		return err
	}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(program))); errno != 0 {
		return os.NewSyscallError("seccomp", errno)
	}
	return nil
}
