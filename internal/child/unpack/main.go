// Package unpack is the helper that reads an image, or pushes one. Every manifest and
// answer of a registry is parsed here and nowhere else. It hands each layer, as a tar
// stream, to the helper in package layer.
//
// The helper starts as root, and before it reads any of them becomes the
// caller's user, closed to that user's debuggers and signals, with no
// capability, an empty root and a seccomp filter. To read a tree whatever its
// owners, it has an id that no account has, and CAP_DAC_READ_SEARCH in a user namespace.
package unpack

import (
	"crypto/x509"
	"errors"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/cordon/cordon/internal/child/imagefs"
	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(unpackmsg.Role, run) }

// contents are an image that has been identified but not yet read.
type contents interface {
	manifest() unpackmsg.Manifest
	// send writes the tar stream of layer n to out.
	send(n int, out io.Writer, limits unpackmsg.Limits, progress *meter) (unpackmsg.Unreadable, error)
}

func run(conn *ipc.Conn) error {
	var job unpackmsg.Job
	files, err := conn.Recv(&job)
	if err != nil {
		return err
	}
	if err := confine(job); err != nil {
		return err
	}
	progress := &meter{report: func(p unpackmsg.Progress) error { return conn.Send(unpackmsg.Reply{Progress: &p}) }}
	failure := func(err error) error { return conn.Send(unpackmsg.Failure(err, redact(job.Registry, err.Error()))) }
	if job.Push == nil {
		return failure(serveLayers(conn, job, files.Get(job.Source), progress))
	}
	digest, err := push(job, files.Get(job.Source), progress)
	if err != nil {
		return failure(err)
	}
	return conn.Send(unpackmsg.Reply{Pushed: digest.String()})
}

// serveLayers identifies the image, and sends the layers that the supervisor asks for. It returns only an error.
func serveLayers(conn *ipc.Conn, job unpackmsg.Job, source *os.File, progress *meter) error {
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
		return err
	}
	manifest := image.manifest()
	for reply := (unpackmsg.Reply{Found: &manifest}); ; {
		if err := conn.Send(reply); err != nil {
			return err
		}
		var order unpackmsg.Order
		files, err := conn.Recv(&order)
		if err != nil {
			return err
		}
		out := io.Discard
		if !order.CheckOnly {
			out = files.Get(order.Stream)
		}
		unreadable, err := image.send(order.Layer, out, job.Limits, progress)
		if err != nil {
			return err
		}
		if order.Layer == len(manifest.Layers)-1 {
			// That deletes the scratch file, so the writer's sync need not write its content.
			ipc.CloseAll(scratch)
		}
		ipc.CloseAll(files)
		reply = unpackmsg.Reply{Read: &unreadable}
	}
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
	root, err := imagefs.RootAt(source)
	if err != nil {
		return nil, err
	}
	if _, err := root.Lstat(layoutMarker); err == nil && !job.Stored {
		return fromLayout(func(name string) (io.ReadCloser, error) { return openRegular(root, name) })
	}
	return fromDirectory(root, job)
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
	return imagefs.Confine(job.Confinement, etc)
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
