//go:build !faults

package fault

// At returns the error that a test wants at a point, which is a phase and a step.
func At(string, string) error { return nil }
