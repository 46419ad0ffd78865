// Package logs reads reflogs for package twoway, and tells git whose entry to write. It runs in the git helper, without root.
package logs

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/handback"
)

// maxMarkBytes bounds the line in a mark.
const maxMarkBytes = 1024

// Since returns the entries of a reflog's text that follow the mark since, and the mark of
// its end. A mark is a length and the line that ends there.
func Since(text, since string) (entries []gitdir.LogEntry, mark string) {
	if text = text[:strings.LastIndexByte(text, '\n')+1]; text == "" {
		return nil, ""
	}
	lastLine := text[strings.LastIndexByte(text[:len(text)-1], '\n')+1:]
	mark = fmt.Sprint(len(text), " ", lastLine[max(len(lastLine)-maxMarkBytes, 0):])

	digits, line, _ := strings.Cut(since, " ")
	if length, _ := strconv.Atoi(digits); length <= len(text) && strings.HasSuffix(text[:length], line) {
		text = text[length:]
	} else if _, rest, found := strings.Cut(text, line); found {
		// Git has expired earlier entries.
		text = rest
	}
	return gitdir.ParseLog(text), mark
}

// Environment returns the variables with which git writes the entry's author and time.
func Environment(e gitdir.LogEntry) []string {
	name, email, _ := strings.Cut(strings.TrimSuffix(e.Who, ">"), "<")
	return []string{"GIT_COMMITTER_NAME=" + name, "GIT_COMMITTER_EMAIL=" + email, "GIT_COMMITTER_DATE=@" + e.When}
}

// FromTables returns the log of a ref in the reftables that link's git has been shown, oldest first.
func FromTables(link *handback.Link, name string) ([]gitdir.LogEntry, error) {
	out, err := link.Git("", nil, "log", "--walk-reflogs", "--date=raw", "--format=%H %H %gn <%ge> %gd%x09%gs", name, "--")
	var text strings.Builder
	for _, line := range slices.Backward(strings.Split(out, "\n")) {
		// %gd is NAME@{TIME ZONE}.
		who, rest, _ := strings.Cut(line, "> ")
		_, rest, _ = strings.Cut(rest, "@{")
		text.WriteString(who + "> " + strings.Replace(rest, "}", "", 1) + "\n")
	}
	return gitdir.ParseLog(text.String()), err
}

// CheckoutName returns what a reflog calls a checkout: its branch, or else its commit.
func CheckoutName(branch, id string) string {
	if branch == "HEAD" {
		return id
	}
	return gitdir.ShortName(branch)
}
