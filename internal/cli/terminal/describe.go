package terminal

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Variables returns, as K=V, those of supctl's variables from which programs learn what the
// terminal can do, TERM aside. Those that lead to a socket, such as TMUX, are left out: a
// program that found one would try to use it.
func Variables() (env []string) {
	for _, name := range []string{
		"COLORTERM", "COLORFGBG", "NO_COLOR", "FORCE_COLOR", "CLICOLOR", "CLICOLOR_FORCE", "FORCE_HYPERLINK",
		"TERM_PROGRAM", "TERM_PROGRAM_VERSION", "TERM_FEATURES", "TERMINAL_EMULATOR", "LC_TERMINAL", "LC_TERMINAL_VERSION",
		"VTE_VERSION", "KONSOLE_VERSION", "XTERM_VERSION", "KITTY_WINDOW_ID", "ALACRITTY_WINDOW_ID", "WT_SESSION",
	} {
		if value, ok := os.LookupEnv(name); ok {
			env = append(env, name+"="+value)
		}
	}
	return env
}

// maxEntry is the size of the largest compiled terminfo entry.
const maxEntry = 32 << 10

// Terminfo returns a value for TERMINFO that holds the compiled entry for term itself, which
// ncurses reads as it would a file. It looks where only the user's settings lead, and with
// system in the system's directories too. It returns "" if there is no such entry.
func Terminfo(term string, system bool) string {
	if term == "" || strings.Contains(term, "/") {
		return ""
	}
	own := os.Getenv("TERMINFO")
	if strings.HasPrefix(own, "b64:") || strings.HasPrefix(own, "hex:") {
		return own
	}
	systemDirs := []string{"/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo", "/usr/lib/terminfo"}
	dirs := []string{own}
	if home, err := os.UserHomeDir(); err == nil {
		dirs = append(dirs, filepath.Join(home, ".terminfo"))
	}
	for _, dir := range slices.Concat(dirs, filepath.SplitList(os.Getenv("TERMINFO_DIRS")), systemDirs) {
		if dir == "" || !system && slices.Contains(systemDirs, dir) {
			continue
		}
		// The subdirectory is the name's first letter, or that in hexadecimal.
		for _, letter := range []string{term[:1], fmt.Sprintf("%02x", term[0])} {
			if entry := readEntry(filepath.Join(dir, letter, term)); entry != nil {
				return "b64:" + base64.StdEncoding.EncodeToString(entry)
			}
		}
	}
	return ""
}

// readEntry returns a file's contents if it is a compiled terminfo entry, and otherwise nil.
func readEntry(path string) []byte {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() > maxEntry {
		return nil
	}
	entry, _ := os.ReadFile(path) // What cannot be read has no magic number.
	if !bytes.HasPrefix(entry, []byte{0x1a, 0x01}) && !bytes.HasPrefix(entry, []byte{0x1e, 0x02}) {
		return nil
	}
	return entry
}
