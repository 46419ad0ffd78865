//go:build !slim

package cli

import "github.com/cordon/cordon/internal/cli/mcpserver"

var serveMCP = mcpserver.Run
