//go:build manual

package main

import "github.com/cordon/cordon/deploy/manual"

func init() { manual.Main(command(), "8") }
