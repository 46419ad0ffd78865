package view

import (
	"cmp"
	"errors"
	"os"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// connection is the guard's socket to the supervisor. After a restart, the next supervisor takes it over.
type connection struct {
	conn *ipc.Conn
	// namespace is the guard's own mount namespace.
	namespace *os.File
	// epoch identifies the supervisor that sent the last reply.
	epoch uint64
}

// errDone is what ask's write function returns when no request is needed.
var errDone = errors.New("there is nothing to ask")

// ask sends a request and waits for the reply, even through a supervisor's restart. write fills in the
// request and returns its files. write runs again for each new supervisor, since the last one may
// have done the job.
func (c *connection) ask(write func(*guardmsg.Request) ([]*os.File, error)) ([]byte, error) {
	text, _, err := c.askForFiles(write)
	return text, err
}

// askForFile is ask for a reply that is one descriptor.
func (c *connection) askForFile(write func(*guardmsg.Request) ([]*os.File, error)) (*os.File, error) {
	_, files, err := c.askForFiles(write)
	if err != nil || len(files) != 1 {
		ipc.CloseAll(files)
		return nil, cmp.Or(err, ipc.ErrProtocol)
	}
	return files[0], nil
}

// askForFiles is ask for a reply that comes with descriptors.
func (c *connection) askForFiles(write func(*guardmsg.Request) ([]*os.File, error)) ([]byte, []*os.File, error) {
	for {
		request := guardmsg.Request{Epoch: c.epoch}
		files, err := write(&request)
		if err == nil {
			err = c.conn.Send(request, append([]*os.File{c.namespace}, files...)...)
		}
		ipc.CloseAll(files)
		var reply guardmsg.Reply
		if err == nil {
			files, err = c.conn.Recv(&reply)
		}
		switch {
		case errors.Is(err, errDone):
			return nil, nil, nil
		case err != nil:
			return nil, nil, err
		case reply.Epoch != c.epoch:
			c.epoch = reply.Epoch
		case reply.Errno != 0:
			return nil, nil, reply.Errno
		default:
			return reply.Text, files, nil
		}
	}
}
