package main

import (
	"testing"

	"github.com/cordon/cordon/test/reference"
)

func TestTheSupervisorPageIsCurrent(t *testing.T) {
	reference.Check(t, "supervisor.md", reference.Commands(command()))
}
