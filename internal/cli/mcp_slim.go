//go:build slim

package cli

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// fullSupctl is supctl built without the tag slim.
const fullSupctl = "supctl-mcp"

// mcp hands over to the full supctl beside this one. Go initialises every linked
// package at each start, so the MCP SDK would slow the commands that never use it.
func (a *app) mcp(context.Context, *mcpFlags) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	full := filepath.Join(filepath.Dir(self), fullSupctl)
	// A link back to this program would have it start itself for ever.
	if target, _ := filepath.EvalSymlinks(full); target == self {
		return fmt.Errorf("%s was built with the tag slim, which leaves the MCP server out", full)
	}
	err = syscall.Exec(full, os.Args, os.Environ())
	return fmt.Errorf("run %s: %w; it holds the MCP server, and must be installed beside supctl", full, err)
}
