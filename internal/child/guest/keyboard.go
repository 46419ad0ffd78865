package guest

import (
	"bytes"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/mux"
)

const (
	// disabledKey is the value of a control character that is turned off. It is also what Ctrl-Space sends,
	// and gVisor takes the one for the other: it would suspend Emacs, which turns VSUSP off.
	disabledKey = 0
	// unusedKey matches no input, since gVisor deals with a carriage return before it looks for control characters.
	unusedKey = '\r'
	// maxTerminals bounds the work that one key causes.
	maxTerminals = 256
)

// keyboard writes to a command's terminal.
type keyboard struct{ master *os.File }

func (k keyboard) Write(p []byte) (int, error) {
	if bytes.IndexByte(p, disabledKey) >= 0 {
		_ = mux.Control(k.master, disableKeys) // If the terminal is closed, the write says so.
		// A program such as tmux may pass the input on to a terminal of its own.
		numbers := numberedEntries("/dev/pts")
		for _, number := range numbers[:min(len(numbers), maxTerminals)] {
			if fd, err := unix.Open("/dev/pts/"+strconv.Itoa(number), unix.O_RDONLY|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
				_, _ = disableKeys(fd), unix.Close(fd) // The input is still delivered.
			}
		}
	}
	return k.master.Write(p)
}

// disableKeys gives those of a terminal's signal keys that are turned off a value that gVisor ignores.
func disableKeys(fd int) error {
	modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil || modes.Lflag&unix.ISIG == 0 {
		return err
	}
	before := modes.Cc
	for _, key := range []int{unix.VINTR, unix.VQUIT, unix.VSUSP} {
		if modes.Cc[key] == disabledKey {
			modes.Cc[key] = unusedKey
		}
	}
	if modes.Cc == before {
		return nil
	}
	return unix.IoctlSetTermios(fd, unix.TCSETS, modes)
}
