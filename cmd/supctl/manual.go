//go:build manual

package main

import (
	"github.com/cordon/cordon/deploy/manual"
	"github.com/cordon/cordon/internal/cli"
)

func init() { manual.Main(cli.Commands(), "1") }
