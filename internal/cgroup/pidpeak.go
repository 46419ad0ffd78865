package cgroup

// ReachedPidLimit reports whether the commands have ever had as many processes
// as the sandbox's own limit allows. If the kernel does not say, they may have.
func (s *Sandbox) ReachedPidLimit() bool {
	peak, peakErr := readUint(s.work.Pids + "/pids.peak")
	limit, limitErr := readUint(s.work.Pids + "/pids.max")
	return peakErr != nil || limitErr != nil || peak >= limit
}
