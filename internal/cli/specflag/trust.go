package specflag

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/terminal"
	"github.com/cordon/cordon/internal/cli/trust"
)

// SayAsks lists what a spec file asks for beyond its repository.
func SayAsks(sess *session.Session, path string, request trust.Request) {
	if request.Unnamed {
		sess.Sayf("%s asks for this:", path)
	} else {
		sess.Sayf("%s asks for this, beyond its repository %s:", path, request.Repository)
	}
	for _, ask := range request.Asks {
		sess.Sayf("  %s", ask)
	}
}

// Consent returns an error unless the user trusts the spec file at path, or agrees to when asked.
func (f *Flags) Consent(path string, request trust.Request) error {
	if f.trusted {
		return nil
	}
	status, err := request.Status()
	if status == trust.Trusted {
		return nil
	}
	SayAsks(f.sess, path, request)
	if err != nil {
		return fmt.Errorf("%w, or add --trust for this once", err)
	}
	problem := path + output.Choose(status == trust.Changed, " has changed since you trusted it", " is not trusted")
	// Not /dev/tty, which under an MCP client is that program's screen.
	if tty := f.sess.Stdin; terminal.Is(tty) && terminal.Is(f.sess.Stderr) && terminal.Take(tty) {
		_, _ = io.WriteString(f.sess.Stderr, fmt.Sprintf("supctl: %s; allow the %s above until it changes? [y/N] ", output.Escape(problem), output.Plural(uint64(len(request.Asks)), "item")))
		if line, _ := terminal.ReadLine(tty, false); slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(line))) {
			return request.Record()
		}
	}
	word := output.Choose(strings.HasPrefix(path, "-"), "./", "") + path
	return fmt.Errorf("%s; to allow that, run `supctl trust %s`, or add --trust for this once", problem, output.ShellQuote(word))
}
