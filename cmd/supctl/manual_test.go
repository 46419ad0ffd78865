package main

import (
	"testing"

	"github.com/cordon/cordon/internal/cli"
	"github.com/cordon/cordon/test/reference"
)

func TestTheSupctlPageIsCurrent(t *testing.T) {
	reference.Check(t, "supctl.md", reference.Commands(cli.Commands()))
}
