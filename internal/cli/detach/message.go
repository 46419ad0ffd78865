// Package detach lets a run of supctl outlive its terminal. It runs with the user's rights.
//
// Three processes take part, each of them supctl. The one that the user started only connects
// the terminal to a holder, and can leave and be replaced. The holder, in a session of its own,
// keeps a pseudo-terminal and records its screen. The runner does the whole run on that
// pseudo-terminal, and so goes on publishing ports, and reports at the end, with nobody attached.
package detach

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Info describes a run.
type Info struct {
	// Project is the run's directory, and Name its program's.
	Project string `json:"project"`
	Name    string `json:"name"`
	// Sandbox is empty until the command starts.
	Sandbox  string    `json:"sandbox"`
	Started  time.Time `json:"started"`
	Attached bool      `json:"attached"`
}

// A message passes between a holder and a terminal or its runner, as a line of JSON. A holder
// may be older than the supctl that attaches to it, so fields are only ever added.
type message struct {
	// Info is the first message to a new holder, with Modes and Size, and from a holder on each later connection.
	Info  *Info         `json:"info,omitempty"`
	Modes *unix.Termios `json:"modes,omitempty"`

	// Data is keys or output.
	Data []byte `json:"data,omitempty"`

	// These come from a terminal. Attach, with Size, asks for the screen and what follows.
	Attach bool          `json:"attach,omitempty"`
	Size   *unix.Winsize `json:"size,omitempty"`
	Signal int           `json:"signal,omitempty"`

	// Detach and Suspend go from the runner to the holder, and on to the terminal. Detach says
	// why. The holder returns Suspend to the runner when the suspension is over.
	Detach  string `json:"detach,omitempty"`
	Suspend bool   `json:"suspend,omitempty"`
	// Repaint asks the runner to have the command draw its screen again.
	Repaint bool `json:"repaint,omitempty"`
	// Sandbox and Said come from the runner. Said is a line of its report on the run.
	Sandbox string `json:"sandbox,omitempty"`
	Said    string `json:"said,omitempty"`
	// Exit is the runner's exit code, and the last message to a terminal.
	Exit *int `json:"exit,omitempty"`
}

// A link carries messages. Any goroutine may send, and one may receive.
type link struct {
	net.Conn
	sending sync.Mutex
	decoder *json.Decoder
}

func newLink(conn net.Conn) *link { return &link{Conn: conn, decoder: json.NewDecoder(conn)} }

// send sends m. A failure shows at the next receive.
func (l *link) send(m message) {
	l.sending.Lock()
	defer l.sending.Unlock()
	if json.NewEncoder(l.Conn).Encode(m) != nil {
		_ = l.Conn.(*net.UnixConn).CloseWrite()
	}
}

func (l *link) receive() (m message, err error) {
	err = l.decoder.Decode(&m)
	return m, err
}

// roleVariable tells a new supctl its role, and the descriptor of its link, as ROLE:FD.
const roleVariable = "CORDON_DETACH_ROLE"

const holderRole, runnerRole = "holder", "runner"

// again returns a command that runs supctl again, with the same arguments.
func again() *exec.Cmd {
	program, err := os.Executable()
	if err != nil {
		program = "/proc/self/exe"
	}
	return &exec.Cmd{Path: program, Args: os.Args}
}

// start starts cmd in a role, and returns the link to it.
func start(cmd *exec.Cmd, role string) (*link, error) {
	// The child's end keeps its number. ExtraFiles would replace a descriptor that the user has passed, as in -f /dev/fd/3.
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(pair[1])
	l, err := linkOn(pair[0])
	if err != nil {
		return nil, err
	}
	cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%s:%d", roleVariable, role, pair[1]))
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// inherited returns the link to the process that started this one in a role, or nil if none did.
func inherited(role string) (*link, error) {
	text, ok := strings.CutPrefix(os.Getenv(roleVariable), role+":")
	if !ok {
		return nil, nil //nolint:nilnil // Most processes have no role.
	}
	fd, err := strconv.Atoi(text)
	if err = errors.Join(err, os.Unsetenv(roleVariable)); err != nil {
		return nil, fmt.Errorf("%s: %w", roleVariable, err)
	}
	return linkOn(fd)
}

// linkOn returns a link on a socket, and closes fd.
func linkOn(fd int) (*link, error) {
	file := os.NewFile(uintptr(fd), "link")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	return newLink(conn), nil
}
