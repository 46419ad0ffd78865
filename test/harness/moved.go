package harness

// StartDoomed is [Supervisor.StartExpectingExit].
func (s *Supervisor) StartDoomed() Result { return s.StartExpectingExit() }
