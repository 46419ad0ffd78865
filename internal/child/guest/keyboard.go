package guest

import (
	"bytes"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/mux"
)

// signalKeys are the control characters for which gVisor sends a signal, even if ISIG is off or they are disabled.
var signalKeys = [...]int{unix.VINTR, unix.VQUIT, unix.VSUSP}

const (
	disabledKey = 0
	// parkedKey matches no input, since gVisor deals with a carriage return before it looks for control characters.
	parkedKey = '\r'
)

// keyboard writes to a terminal, and parks each of signalKeys that is about to send a signal that Linux would not.
//
// A key stays parked until input comes with ISIG on. gVisor may look at a byte long after its write, and a program
// often answers one by setting the modes, which putting the key back at that moment could undo.
type keyboard struct {
	master *os.File
	// own has what each key was before it was last parked.
	own [len(signalKeys)]byte
}

func (k *keyboard) Write(p []byte) (int, error) {
	// If this fails the terminal is closed, and the write says so.
	_ = mux.Control(k.master, func(fd int) error {
		modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
		if err != nil || !k.prepare(modes, p) {
			return err
		}
		return unix.IoctlSetTermios(fd, unix.TCSETS, modes)
	})
	return k.master.Write(p)
}

// prepare makes the modes fit for some input, and reports whether it has changed them.
func (k *keyboard) prepare(modes *unix.Termios, input []byte) bool {
	before, signals := modes.Cc, modes.Lflag&unix.ISIG != 0
	for i, index := range signalKeys {
		key := &modes.Cc[index]
		if *key == parkedKey && signals {
			*key = k.own[i]
		}
		if *key != parkedKey && (!signals || *key == disabledKey) && bytes.IndexByte(input, *key) >= 0 {
			k.own[i], *key = *key, parkedKey
		}
	}
	return modes.Cc != before
}
