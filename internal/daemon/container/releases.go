package container

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
)

// The directory of releases holds these, and a directory for each release, named for its content.
// The 1 is the version of the layout, and of what is said on the socket: a release's name, and
// in answer either "serving" or an error.
const (
	socketName  = "install.1.sock"
	currentName = "current.1"
)

var releaseName = regexp.MustCompile(`^[0-9a-f]{32}$`)

// releases is a directory of supervisors, each with its config, and the socket on which [Install] offers them.
type releases struct {
	dir    string
	offers chan offer
}

// offer asks for a release to be run.
type offer struct {
	release string
	conn    net.Conn
}

func (o offer) answer(err error) {
	text := serving
	if err != nil {
		text = err.Error()
	}
	_, _ = io.WriteString(o.conn, text) // An installer that has gone will ask again.
	_ = o.conn.Close()
}

func releaseFiles(dir, release string) (program, config string) {
	return filepath.Join(dir, release, "supervisor"), filepath.Join(dir, release, "config.yaml")
}

// openReleases listens in dir for as long as the process lasts.
func openReleases(dir string) (*releases, error) {
	if err := makeRootsDir(dir); err != nil {
		return nil, err
	}
	socket := filepath.Join(dir, socketName)
	if other, err := net.Dial("unix", socket); err == nil {
		_ = other.Close()
		return nil, fmt.Errorf("another container is using %s", dir)
	}
	_ = os.Remove(socket) // If it stays, Listen says so.
	umask := syscall.Umask(0o177)
	listener, err := net.Listen("unix", socket)
	syscall.Umask(umask)
	if err != nil {
		return nil, err
	}
	r := &releases{dir: dir, offers: make(chan offer)}
	go r.accept(listener)
	return r, nil
}

// makeRootsDir makes dir, and checks that only root can put a program there.
func makeRootsDir(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	info, err := os.Stat(dir)
	if err == nil && (info.Sys().(*syscall.Stat_t).Uid != 0 || info.Mode()&0o022 != 0) {
		return fmt.Errorf("%s must be root's, and writable by no other user, since root runs what is in it", dir)
	}
	return err
}

func (r *releases) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			time.Sleep(time.Second)
			continue
		}
		_ = conn.SetReadDeadline(time.Now().Add(stopTimeout))
		name, _ := io.ReadAll(io.LimitReader(conn, maxReport))
		if o := (offer{string(name), conn}); releaseName.Match(name) {
			r.offers <- o
		} else {
			o.answer(fmt.Errorf("%q is not the name of a release", name))
		}
	}
}

// current returns the release that last served, or "".
func (r *releases) current() string {
	release, _ := os.Readlink(filepath.Join(r.dir, currentName))
	return release
}

// setCurrent records the release that serves, and removes the others but the one before it.
func (r *releases) setCurrent(release string) error {
	previous := r.current()
	if err := renameio.Symlink(release, filepath.Join(r.dir, currentName)); err != nil {
		return err
	}
	entries, err := os.ReadDir(r.dir)
	for _, entry := range entries {
		if name := entry.Name(); releaseName.MatchString(name) && name != release && name != previous {
			err = errors.Join(err, os.RemoveAll(filepath.Join(r.dir, name)))
		}
	}
	return err
}

// Install copies this program and a config file to dir, and has the container that runs from dir
// change to them. It waits for there to be such a container, and returns once the supervisor serves.
func Install(ctx context.Context, dir, configFile string) error {
	release, err := store(dir, configFile)
	if err != nil {
		return err
	}
	socket := &net.UnixAddr{Net: "unix", Name: filepath.Join(dir, socketName)}
	conn, err := net.DialUnix("unix", nil, socket)
	for errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		select {
		case <-ctx.Done():
			return fmt.Errorf("no supervisor's container runs from %s: %w", dir, err)
		case <-time.After(100 * time.Millisecond):
			conn, err = net.DialUnix("unix", nil, socket)
		}
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = io.WriteString(conn, release)
	if err = errors.Join(err, conn.CloseWrite()); err != nil {
		return err
	}
	switch answer, err := io.ReadAll(conn); {
	case string(answer) == serving:
		return nil
	case len(answer) == 0:
		return errors.Join(errors.New("the supervisor's container ended without an answer"), err)
	default:
		return fmt.Errorf("%s", answer)
	}
}

// store writes the files of a release, and returns its name.
func store(dir, configFile string) (release string, err error) {
	program, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return "", err
	}
	config, err := os.ReadFile(configFile)
	if err != nil {
		return "", err
	}
	programSum := sha256.Sum256(program)
	sum := sha256.Sum256(append(programSum[:], config...))
	release = hex.EncodeToString(sum[:16])
	if err := makeRootsDir(dir); err != nil {
		return "", err
	}
	if err := os.MkdirAll(filepath.Join(dir, release), 0o755); err != nil {
		return "", err
	}
	programPath, configPath := releaseFiles(dir, release)
	// The program is written last. If it is there it may be running, and must keep its path.
	if _, err := os.Stat(programPath); err == nil {
		return release, nil
	}
	if err := renameio.WriteFile(configPath, config, 0o600, renameio.WithTempDir(dir)); err != nil {
		return "", err
	}
	return release, renameio.WriteFile(programPath, program, 0o755, renameio.WithTempDir(dir), renameio.IgnoreUmask())
}
