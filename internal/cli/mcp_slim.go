//go:build slim

package cli

import "github.com/cordon/cordon/internal/cli/command/mcp"

var serveMCP = mcp.ExecSibling
