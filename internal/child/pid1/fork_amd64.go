package pid1

// cloneAndRun forks a child that makes count system calls, and writes report to the descriptor
// failures if one fails. It returns the child's pid, or a negative error number. The child touches
// no memory but calls, what they point to, and report: not even a stack.
//
//go:noescape
func cloneAndRun(args *cloneArgs, calls *call, count, failures int, report *failure) int
