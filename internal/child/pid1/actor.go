package pid1

import (
	"errors"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/setid"
	"github.com/cordon/cordon/internal/model/refusal"
)

// actor implements setid.Actor. Where commands are root, each call is made by a child of init that takes
// the caller's credentials. So the kernel does all the checking, and init needs no rights over the files
// of the sandbox's other users. The child keeps init's real uid, so the workload cannot trace it.
//
// In any other sandbox every thread has init's rights over files, and init makes the call itself.
type actor struct {
	// userns is nil unless commands are root.
	userns *userNamespace
	// proc is /proc.
	proc int
}

func (a actor) Open(as *setid.Credentials, dir int, name string, how unix.OpenHow) (int, error) {
	if a.userns == nil {
		how.Flags |= unix.O_CLOEXEC
		return unix.Openat2(dir, name, &how)
	}
	return a.run(as, len(name), true, func(s *script) {
		s.add("umask", unix.SYS_UMASK, uintptr(as.Umask))
		s.add("close", unix.SYS_CLOSE, 0)
		s.add("openat2", unix.SYS_OPENAT2, uintptr(dir), pointerTo(s, []byte(name)...), pointerTo(s, how), unix.SizeofOpenHow)
	})
}

func (a actor) Chmod(as *setid.Credentials, fd int, mode uint32) error {
	name := "self/fd/" + strconv.Itoa(fd)
	if a.userns == nil {
		return unix.Fchmodat(a.proc, name, mode|refusal.Approved, 0)
	}
	_, err := a.run(as, 0, false, func(s *script) {
		s.add("fchmodat", unix.SYS_FCHMODAT, uintptr(a.proc), pointerTo(s, []byte(name)...), uintptr(mode|refusal.Approved))
	})
	return err
}

// msghdr is unix.Msghdr without Go pointers.
type msghdr struct {
	_                                        [2]uintptr // name and its length
	iov, iovCount, control, controlLength, _ uintptr
}

// run has a child make the calls that addCalls adds, and waits for it. extra is the size of their
// large arguments. If opens is set, run returns the child's descriptor 0.
func (a actor) run(as *setid.Credentials, extra int, opens bool, addCalls func(*script)) (int, error) {
	s, err := newScript(extra)
	if err != nil {
		return -1, err
	}
	defer s.free()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	ours, theirs := pair[0], pair[1]
	defer unix.Close(ours)

	a.userns.actAs(s, as)
	addCalls(s)
	// One byte says that all went well. A failure is longer, and a child that is killed sends nothing.
	done := msghdr{iov: pointerTo(s, pointerTo[byte](s, 0), 1), iovCount: 1}
	rights := unix.UnixRights(0)
	if opens {
		done.control, done.controlLength = pointerTo(s, rights...), uintptr(len(rights))
	}
	s.add("sendmsg", unix.SYS_SENDMSG, uintptr(theirs), pointerTo(s, done))
	s.add("exit", unix.SYS_EXIT_GROUP, 0)
	_, err = s.fork(cloneArgs{}, theirs)
	if _ = unix.Close(theirs); err != nil {
		return -1, unix.ENOMEM // Not EAGAIN, which no chmod gives.
	}

	var f failure
	whole := unsafe.Slice((*byte)(unsafe.Pointer(&f)), unsafe.Sizeof(f))
	var n, controlLength int
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		n, controlLength, _, _, err = unix.Recvmsg(ours, whole, rights, unix.MSG_CMSG_CLOEXEC)
	}
	switch {
	case err == nil && n == len(whole):
		return -1, f.errno
	case err != nil || n == 0 || opens && controlLength < unix.CmsgLen(4):
		return -1, unix.EIO
	}
	return int(*(*int32)(unsafe.Pointer(&rights[unix.CmsgLen(0)]))), nil
}
