// Package fault lets tests fail the supervisor, or kill it, at a named point.
// That takes a binary built with the tag "faults". In any other, the compiler
// reduces At to nothing.
package fault
