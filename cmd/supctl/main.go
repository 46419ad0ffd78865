// Supctl runs commands in Cordon sandboxes and manages them. It needs no
// privilege beyond access to the supervisor's socket.
package main

import (
	"os"

	"github.com/cordon/cordon/internal/cli"
)

func main() {
	os.Exit(cli.Main(os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
