package mcp

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/cordon/cordon/internal/cli/session"
)

// sibling is the program that links the MCP SDK.
const sibling = "supctl-mcp"

const howToInstall = "it holds the MCP server, and must be installed beside supctl: the packages, the archives and the container image " +
	"have both, and so does `go install github.com/cordon/cordon/cmd/...@latest`"

// ExecSibling is the ServeFunc of supctl: it replaces this process with supctl-mcp from
// the same directory, and passes on its arguments. PATH is not searched, since an MCP
// client may have put a repository's directories on it.
func ExecSibling(context.Context, *session.Session, *Options) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	program := filepath.Join(filepath.Dir(self), sibling)
	// A link to supctl, or a copy of it, would start itself for ever.
	if target, _ := filepath.EvalSymlinks(program); target == self {
		return fmt.Errorf("%s is supctl under another name; the real %s is needed, since %s", program, sibling, howToInstall)
	}
	err = syscall.Exec(program, os.Args, os.Environ())
	return fmt.Errorf("run %s: %w; %s", program, err, howToInstall)
}
