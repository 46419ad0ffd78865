package guest

import (
	"bytes"
	"maps"
	"os"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/mux"
)

// signalKeys are the control characters for which gVisor sends a signal, even if ISIG is off or they are disabled.
var signalKeys = [...]int{unix.VINTR, unix.VQUIT, unix.VSUSP}

const (
	// usualSignalKeys are what signalKeys are by default, and when they are disabled.
	usualSignalKeys = "\x03\x1c\x1a\x00"
	disabledKey     = 0
	// parkedKey matches no input, since gVisor deals with a carriage return before it looks for control characters.
	parkedKey = '\r'
	// maxTerminals bounds the work that one key causes.
	maxTerminals = 256
)

// parking parks each of signalKeys that is about to send a signal that Linux would not.
//
// A key stays parked until input comes with ISIG on. gVisor may look at a byte long after its write, and a program
// often answers one by setting the modes, which putting the key back at that moment could undo.
type parking struct {
	mu sync.Mutex
	// own has, for each terminal, what its keys were before they were last parked. gVisor uses no number twice.
	own map[int][len(signalKeys)]byte
}

// keyboard writes to a command's terminal.
type keyboard struct {
	*parking
	master *os.File
	// number is the terminal's name in /dev/pts.
	number int
}

func (k *keyboard) Write(p []byte) (int, error) {
	k.mu.Lock()
	// If this fails the terminal is closed, and the write says so.
	var isRaw bool
	_ = mux.Control(k.master, func(fd int) error {
		isRaw = k.prepare(k.number, fd, p)
		return nil
	})
	if isRaw {
		k.prepareOthers(p)
	}
	k.mu.Unlock()
	return k.master.Write(p)
}

// prepareOthers prepares every other terminal, since a program such as tmux may pass the input on to one of its own.
func (k *keyboard) prepareOthers(input []byte) {
	numbers := slices.Collect(maps.Keys(k.own))
	if bytes.ContainsAny(input, usualSignalKeys) {
		numbers = append(numbers, numberedEntries("/dev/pts")...)
	}
	slices.Sort(numbers)
	numbers = slices.Compact(numbers)
	for _, number := range numbers[:min(len(numbers), maxTerminals)] {
		if number == k.number {
			continue
		}
		fd, err := unix.Open("/dev/pts/"+strconv.Itoa(number), unix.O_RDONLY|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			delete(k.own, number)
			continue
		}
		k.prepare(number, fd, input)
		_ = unix.Close(fd)
	}
}

// prepare makes a terminal's modes fit for some input, and reports whether ISIG is off. The caller holds mu.
func (p *parking) prepare(number int, fd int, input []byte) (isRaw bool) {
	modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return false
	}
	before, own, signals := modes.Cc, p.own[number], modes.Lflag&unix.ISIG != 0
	for i, index := range signalKeys {
		key := &modes.Cc[index]
		if *key == parkedKey && signals {
			*key = own[i]
		}
		if *key != parkedKey && (!signals || *key == disabledKey) && bytes.IndexByte(input, *key) >= 0 {
			own[i], *key = *key, parkedKey
		}
	}
	if modes.Cc != before {
		p.own[number] = own
		_ = unix.IoctlSetTermios(fd, unix.TCSETS, modes) // The input is still delivered.
	}
	return !signals
}
