// Cordon-api serves E2B's HTTP API on top of a Cordon supervisor. It needs no
// privilege beyond access to the supervisor's socket.
package main

import (
	"os"

	"github.com/cordon/cordon/internal/remote"
)

func main() {
	os.Exit(remote.Main(os.Args[1:], os.Stdout, os.Stderr))
}
