//go:build !faults

// Package fault lets tests fail the supervisor, or kill it, at a named point.
// That takes a binary built with the tag "faults". In any other there is only
// this file, which the compiler reduces to nothing.
package fault

// At returns the error that a test wants at a point, which is a phase and a step.
func At(string, string) error { return nil }
