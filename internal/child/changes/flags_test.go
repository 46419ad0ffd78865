package changes

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/obeyed"
)

func TestFlagsNameWhatTheHostObeys(t *testing.T) {
	for _, c := range []struct{ path, target, want string }{
		{"src/main.go", "", ""},
		{"web/package.json", "", "build"},
		{".github/workflows/ci.yml", "", "ci"},
		{"vendor/x/.GIT/hooks/pre-push", "", "git"},
		{".husky/pre-commit", "", "hook"},
		{".vscode", "settings", "editor"},
		{".claude/settings.json", "", "agent"},
		{"notes", ".git/config", "git"},
		{"a/b/link", "../../c", ""},
		{"a/b/link", "../../../c", "link-out"},
		{"a/b/link", "self/..", "link-out"},
		{"link", "/etc/passwd", "link-out"},
	} {
		n := node{state: state{Mode: unix.S_IFREG | 0o644}}
		if c.target != "" {
			n = node{state: state{Mode: unix.S_IFLNK | 0o777}, target: c.target}
		}
		if got := strings.Join((&helper{obeyed: obeyed.New()}).flagsOf(c.path, n), ","); got != c.want {
			t.Errorf("%s (link to %q) is flagged %q, want %q", c.path, c.target, got, c.want)
		}
	}
}
