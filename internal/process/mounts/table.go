package mounts

import (
	"strconv"
	"strings"
)

// Table is the calling process's mount table.
const Table = "/proc/self/mountinfo"

// Point returns the mount point in a line of the mount table, or "" if the line has none.
func Point(line string) string {
	const column = 4
	if fields := strings.SplitN(line, " ", column+2); len(fields) > column {
		return Unescape(fields[column])
	}
	return ""
}

// Unescape undoes the octal escapes with which the mount table writes spaces and the like.
func Unescape(field string) string {
	before, after, found := strings.Cut(field, `\`)
	if !found || len(after) < 3 {
		return field
	}
	code, _ := strconv.ParseUint(after[:3], 8, 8)
	return before + string([]byte{byte(code)}) + Unescape(after[3:])
}
