//go:build !amd64 || cgo

package pid1

// excludeMemoryFromForks does nothing here. A child that runs Go code needs init's stack, and with
// a C library the kernel writes to the rseq area that the child has inherited.
func excludeMemoryFromForks() error { return nil }
