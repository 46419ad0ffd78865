package fault

import "fmt"

// A Step is a named action. Name is a verb phrase that can follow "cannot" in an error message.
type Step struct {
	Name string
	Do   func() error
}

// Run does steps in order, with a fault point before each, and stops at the first that fails.
func Run(phase string, steps []Step) error {
	for _, step := range steps {
		err := At(phase, step.Name)
		if err == nil {
			err = step.Do()
		}
		if err != nil {
			return fmt.Errorf("%s: %w", step.Name, err)
		}
	}
	return nil
}
