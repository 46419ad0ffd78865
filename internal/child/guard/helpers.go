package guard

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// serveCalls accepts the helpers of file calls, which live outside the guard's filter.
func (g *Guard) serveCalls() {
	raw, err := g.calls.SyscallConn()
	if err == nil {
		err = raw.Read(func(socket uintptr) bool {
			for {
				fd, _, err := unix.Accept4(int(socket), unix.SOCK_CLOEXEC)
				if err != nil {
					return false
				}
				go g.serveHelper(fd)
			}
		})
	}
	fail(err)
}

func (g *Guard) serveHelper(fd int) {
	conn, err := ipc.FromFD(fd, ipc.Limits{Bytes: guardmsg.MaxBytes, Files: 2})
	if err != nil {
		return
	}
	defer conn.Close()
	for c := (&call{guard: g}); err == nil; {
		var request guardmsg.Call
		if c.files, err = conn.Recv(&request); err != nil {
			return
		}
		c.memory = request.Memory
		err = c.answerHelper(conn, request)
		ipc.CloseAll(c.files)
	}
}

// answerHelper holds mu until the answer is on its way, so that a file in it counts as open.
func (c *call) answerHelper(conn *ipc.Conn, request guardmsg.Call) error {
	c.guard.mu.Lock()
	defer c.guard.mu.Unlock()
	defer c.finish()
	switch err := c.dispatch(request.Number, request.Args); {
	case errors.Is(err, errPass):
		return conn.Send(guardmsg.Result{Passed: true})
	case err != nil:
		return conn.Send(guardmsg.Result{Errno: errnoOf(err)})
	case c.opened == nil:
		return conn.Send(guardmsg.Result{})
	}
	file := os.NewFile(uintptr(c.opened.fd), "file")
	defer file.Close()
	c.opened = nil
	return conn.Send(guardmsg.Result{}, file)
}
