package terminal

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cli/output"
)

// Take prepares tty for a prompt by discarding what was typed earlier, which was not meant
// as an answer. It reports false if supctl is in the background.
func Take(tty *os.File) (ok bool) {
	// File.Fd would turn read deadlines off.
	raw, err := tty.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		ok = !inBackground(int(fd)) && unix.IoctlSetInt(int(fd), unix.TCFLSH, unix.TCIFLUSH) == nil
	}) == nil && ok
}

// ReadLine reads one line. If the terminal is raw, ReadLine does the echoing and erasing
// itself. Ctrl-C and Ctrl-D give io.EOF.
func ReadLine(tty io.ReadWriter, raw bool) (string, error) {
	const ctrlC, ctrlD, erase = 0x03, 0x04, 0x7f
	echo := func(text string) {
		if raw {
			_, _ = io.WriteString(tty, text)
		}
	}
	var line []byte
	for key := make([]byte, 1); ; {
		_, err := tty.Read(key)
		switch {
		case errors.Is(err, io.EOF), err == nil && (key[0] == ctrlC || key[0] == ctrlD):
			echo("\r\n")
			return "", io.EOF
		case err != nil:
			return "", err
		case key[0] == '\r' || key[0] == '\n':
			echo("\r\n")
			return string(line), nil
		case key[0] == erase || key[0] == '\b':
			if len(line) > 0 {
				line = line[:len(line)-1]
				echo("\b \b")
			}
		default:
			// Control characters are kept, so that a terminal's reply to a
			// workload's query can never spell an answer.
			line = append(line, key[0])
			echo(output.Choose(key[0] >= ' ' && key[0] < erase, string(key), "?"))
		}
	}
}
