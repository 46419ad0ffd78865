//go:build !faults

package fault

// At marks a fault point, named by a phase and a step. In this build it does nothing.
func At(string, string) error { return nil }
