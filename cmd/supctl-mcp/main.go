// Supctl-mcp is the MCP server that `supctl mcp` hands its arguments to. It is
// a separate program so that supctl starts without initialising the MCP SDK. It needs
// no privilege beyond access to the supervisor's socket.
package main

import (
	"os"

	"github.com/cordon/cordon/internal/cli"
	"github.com/cordon/cordon/internal/cli/mcpserver"
)

func main() {
	os.Exit(cli.MainMCP(mcpserver.Run, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
