package guard

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// serveHelpers accepts connections from the helpers that serve the API's file calls. Those are not
// under the guard's filter, so they send their system calls as messages.
func (g *Guard) serveHelpers() {
	raw, err := g.helperSocket.SyscallConn()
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
	for c := g.newCall(); err == nil; {
		var request guardmsg.Call
		if c.Files, err = conn.Recv(&request); err != nil {
			return
		}
		c.Memory = request.Memory
		err = c.answerHelper(conn, request)
		ipc.CloseAll(c.Files)
	}
}

// answerHelper makes one call for a file helper. It holds mu until the answer is sent, so that
// reconciling cannot run before the helper has been sent a newly opened file.
func (c *call) answerHelper(conn *ipc.Conn, request guardmsg.Call) error {
	c.guard.mu.Lock()
	defer c.guard.mu.Unlock()
	defer c.finish()
	switch err := c.dispatch(request.Number, request.Args); {
	case errors.Is(err, trapped.ErrPass):
		return conn.Send(guardmsg.Result{Passed: true})
	case err != nil:
		return conn.Send(guardmsg.Result{Errno: errnoOf(err)})
	case c.opened == nil:
		return conn.Send(guardmsg.Result{})
	}
	file := os.NewFile(uintptr(c.opened.fd), "file")
	defer file.Close()
	c.opened.fd = -1
	return conn.Send(guardmsg.Result{}, file)
}
