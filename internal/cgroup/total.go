package cgroup

// Usage returns the time and memory of all the instance's sandboxes, with their
// inits and gateways. The time includes sandboxes that have gone.
func (r *Root) Usage() (Usage, error) { return r.group.timeAndMemory() }
