//go:build manual

package main

import (
	"github.com/cordon/cordon/deploy/manual"
	"github.com/cordon/cordon/internal/remote"
)

func init() { manual.Main(remote.Command(), "8") }
