package guest

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
)

// processes returns the ids of all but the guest.
func processes() []int {
	return slices.DeleteFunc(numberedEntries("/proc"), func(pid int) bool { return pid <= 1 })
}

// numberedEntries returns the names in a directory that are numbers.
func numberedEntries(path string) (numbers []int) {
	dir, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(-1) // An entry may go meanwhile.
	for _, name := range names {
		if n, err := strconv.Atoi(name); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

// procFile returns the text of one of a process's files, or "" if the process is gone.
func procFile(pid int, name string) string {
	text, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/" + name)
	return string(text)
}

// mappedFiles lists the files of the host's system that processes have mapped, as many as a report holds.
func mappedFiles() (files []guestmsg.File) {
	const perEntry = 80
	seen, room := map[string]bool{}, guestmsg.MaxReportBytes/8
	for _, pid := range processes() {
		for line := range strings.Lines(procFile(pid, "maps")) {
			name := strings.TrimSpace(line[max(strings.IndexByte(line, '/'), 0):])
			var stat unix.Stat_t
			if !seen[name] && rootplan.IsSystemFile(name) && strconv.CanBackquote(name) && len(name)+perEntry <= room && unix.Stat(name, &stat) == nil {
				files, room = append(files, guestmsg.File{Path: name, Size: stat.Size, Modified: stat.Mtim.Nano()}), room-len(name)-perEntry
			}
			seen[name] = true
		}
	}
	return files
}
