// Package unpack is the helper that reads an image and writes its files. Every
// archive, manifest and answer of a registry is parsed here and nowhere else.
//
// The helper starts as root, and before it reads any of them becomes the
// caller's user, closed to that user's debuggers and signals, with no
// capability, an empty root and a seccomp filter. The only directory that it
// can write is a detached mount, which has no parent to climb to.
package unpack

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(unpackmsg.Role, run) }

// contents are an image that has been identified but not yet read.
type contents interface {
	digest() string
	// size is the total number of bytes that writeTo will report to the meter.
	size() uint64
	writeTo(*tree, *meter) error
}

var (
	errForbidden = errors.New("the operator's policy forbids it")
	errNoRoom    = errors.New("it does not fit in your share of the store")
)

func run(conn *ipc.Conn) error {
	var job unpackmsg.Job
	files, err := conn.Recv(&job)
	if err != nil {
		return err
	}
	if err := confine(job); err != nil {
		return err
	}
	summary, err := work(conn, job, files.Get(job.Source))
	if err == nil {
		return conn.Send(unpackmsg.Reply{Done: &summary})
	}
	reply := unpackmsg.Reply{Error: clip(redact(job.Registry, err.Error()))}
	if errors.Is(err, errForbidden) {
		reply.Cause = unpackmsg.Forbidden
	} else if errors.Is(err, errNoRoom) {
		reply.Cause = unpackmsg.NoRoom
	}
	return conn.Send(reply)
}

func work(conn *ipc.Conn, job unpackmsg.Job, source *os.File) (unpackmsg.Summary, error) {
	var scratch ipc.Files
	image, err := identify(job, source, func() (_ *os.File, err error) {
		if err := conn.Send(unpackmsg.Reply{NeedsScratch: true}); err != nil {
			return nil, err
		}
		var answer unpackmsg.Scratch
		scratch, err = conn.Recv(&answer)
		return scratch.Get(answer.File), err
	})
	if err != nil {
		return unpackmsg.Summary{}, err
	}
	if err := conn.Send(unpackmsg.Reply{Digest: image.digest()}); err != nil {
		return unpackmsg.Summary{}, err
	}
	var order unpackmsg.Order
	files, err := conn.Recv(&order)
	if err != nil {
		return unpackmsg.Summary{}, err
	}
	root, err := rootAt(files.Get(order.Dir))
	if err != nil {
		return unpackmsg.Summary{}, err
	}
	out := newTree(root, job.Limits, order.Room)
	progress := &meter{Progress: unpackmsg.Progress{Total: image.size()}, report: func(p unpackmsg.Progress) error { return conn.Send(unpackmsg.Reply{Progress: &p}) }}
	if err := image.writeTo(out, progress); err != nil {
		return unpackmsg.Summary{}, err
	}
	// Close the scratch file first: that deletes it, so the sync need not write its content.
	ipc.CloseAll(scratch)
	return out.summary, out.sync()
}

// identify finds the image in a registry, an archive, a layout or a directory.
func identify(job unpackmsg.Job, source *os.File, scratch func() (*os.File, error)) (contents, error) {
	if job.Registry != nil {
		return fromRegistry(job.Registry)
	}
	info, err := source.Stat()
	if err != nil {
		return nil, err
	}
	if !info.IsDir() {
		return fromArchive(&archive{source, job.Limits, scratch})
	}
	root, err := rootAt(source)
	if err != nil {
		return nil, err
	}
	if _, err := root.Lstat(layoutMarker); err == nil {
		return fromLayout(func(name string) (io.ReadCloser, error) { return openRegular(root, name) })
	}
	return fromDirectory(root, job.Limits, job.User)
}

// rootAt returns dir as an os.Root. It makes dir the working directory to do so, as
// there is no /proc to name a descriptor by.
func rootAt(dir *os.File) (*os.Root, error) {
	if err := dir.Chdir(); err != nil {
		return nil, fmt.Errorf("enter it: %w", errors.Unwrap(err))
	}
	// Closing a detached mount's last descriptor unmounts its submounts, so a copy
	// stays open for the life of the process.
	if _, err := unix.FcntlInt(dir.Fd(), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		return nil, err
	}
	return os.OpenRoot(".")
}

// confine gives up root, in a root directory that holds only the resolver's files. It
// must run on the process's first thread.
func confine(job unpackmsg.Job) error {
	etc := map[string][]byte{}
	if job.Registry != nil {
		// Load the CA certificates while the host's files are reachable. Go caches them for every TLS connection.
		if _, err := x509.SystemCertPool(); err != nil {
			return err
		}
		for _, name := range []string{"/etc/hosts", "/etc/resolv.conf"} {
			text, err := os.ReadFile(name)
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			etc[name] = text
		}
		// Turn off search domains, or the host that is dialled could differ from the one that was checked.
		etc["/etc/resolv.conf"] = append(etc["/etc/resolv.conf"], "\nsearch .\n"...)
	}
	return harden.Confine(harden.Confinement{User: job.User, Root: harden.EmptyRoot{Files: etc}.Enter, Filter: job.Filter})
}

// meter counts the source's bytes, and reports them a few times a second.
type meter struct {
	unpackmsg.Progress
	report func(unpackmsg.Progress) error
	last   time.Time
}

func (m *meter) Write(p []byte) (int, error) {
	m.Done += uint64(len(p))
	if time.Since(m.last) < 100*time.Millisecond {
		return len(p), nil
	}
	m.last = time.Now()
	return len(p), m.report(m.Progress)
}

// clip cuts a text to the length that a reply may have.
func clip(text string) string { return text[:min(len(text), unpackmsg.MaxText)] }
