package seccomp

func archProbes() map[string]probe { return nil }
