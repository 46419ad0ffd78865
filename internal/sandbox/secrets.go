package sandbox

// secretsEnvironment returns the variables that hold placeholders.
func (s *Sandbox) secretsEnvironment() map[string]string { return nil }
