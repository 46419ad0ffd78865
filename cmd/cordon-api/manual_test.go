package main

import (
	"testing"

	"github.com/cordon/cordon/internal/remote"
	"github.com/cordon/cordon/test/reference"
)

func TestTheCordonAPIPageIsCurrent(t *testing.T) {
	reference.Check(t, "cordon-api.md", reference.Commands(remote.Command()))
}
