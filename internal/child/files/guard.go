package files

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// dialGuard connects to the sandbox's guard, which only root can reach.
func (w *worker) dialGuard() error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = unix.Connect(fd, &unix.SockaddrUnix{Name: guardmsg.CallSocket})
	}
	if err == nil {
		// It stays blocking: to wait in the runtime's poller, the main thread would have to wake another.
		w.guard, err = ipc.FromFile(os.NewFile(uintptr(fd), "guard"), ipc.Limits{Bytes: guardmsg.MaxBytes, Files: 1})
	}
	return err
}

// descriptor marks an argument of a system call as a file descriptor.
type descriptor int

// orGuard returns err, the result of a system call, unless err is EROFS and there is a guard.
// Then it asks the guard to make the same call, whose arguments are descriptors, strings and ints.
func (w *worker) orGuard(err error, number int, args ...any) error {
	_, err = w.askGuard(err, number, args...)
	return err
}

// askGuard is orGuard for a call that may open a file.
func (w *worker) askGuard(refusal error, number int, args ...any) (opened []*os.File, err error) {
	if w.guard == nil || !errors.Is(refusal, unix.EROFS) {
		return nil, refusal
	}
	if err := w.sendCall(number, args...); err != nil {
		return nil, err
	}
	return w.awaitResult()
}

// sendCall asks the guard to make a call. It answers calls in order.
func (w *worker) sendCall(number int, args ...any) error {
	// Memory starts with a spare byte, since offset 0 would be taken for a null pointer.
	call := guardmsg.Call{Number: number, Memory: []byte{0}}
	var files []*os.File
	defer func() { ipc.CloseAll(files) }()
	for i, arg := range args {
		switch arg := arg.(type) {
		case descriptor:
			fd, err := unix.FcntlInt(uintptr(arg), unix.F_DUPFD_CLOEXEC, 0)
			if err != nil {
				return err
			}
			call.Args[i], files = uint64(len(files)), append(files, os.NewFile(uintptr(fd), "argument"))
		case string:
			call.Args[i], call.Memory = uint64(len(call.Memory)), append(append(call.Memory, arg...), 0)
		case int:
			call.Args[i] = uint64(arg) //nolint:gosec // It is a mode or flags.
		}
	}
	return w.guard.Send(call, files...)
}

func (w *worker) awaitResult() (opened []*os.File, err error) {
	var result guardmsg.Result
	switch opened, err = w.guard.Recv(&result); {
	case err == nil && result.Passed:
		return nil, unix.EROFS
	case err == nil && result.Errno != 0:
		return nil, result.Errno
	}
	return opened, err
}

func (w *worker) mkdirAt(dir int, name string, mode os.FileMode) error {
	return w.orGuard(unix.Mkdirat(dir, name, uint32(mode)), unix.SYS_MKDIRAT, descriptor(dir), name, int(mode))
}

func (w *worker) unlinkAt(dir int, name string, flags int) error {
	return w.orGuard(unix.Unlinkat(dir, name, flags), unix.SYS_UNLINKAT, descriptor(dir), name, flags)
}

func (w *worker) renameAt(dir int, name string, newDir int, newName string) error {
	return w.orGuard(unix.Renameat(dir, name, newDir, newName), unix.SYS_RENAMEAT2, descriptor(dir), name, descriptor(newDir), newName)
}

func (w *worker) createAt(dir int, name string, flags, mode int) (*os.File, error) {
	fd, err := unix.Openat(dir, name, flags, uint32(mode)) //nolint:gosec // It is a mode.
	if err == nil {
		return os.NewFile(uintptr(fd), "file"), nil
	}
	opened, err := w.askGuard(err, unix.SYS_OPENAT, descriptor(dir), name, flags, mode)
	if err != nil {
		return nil, err
	}
	return opened[0], nil
}
