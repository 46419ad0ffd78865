package cmdline

import "fmt"

// Supctl's own exit codes. A signal N gives ExitSignalBase + N.
const (
	ExitCheckFailed = 1
	ExitDenied      = 123
	ExitFailure     = 125
	ExitSignalBase  = 128
)

// ExitStatus is an error that ends supctl with an exit code and no further message.
type ExitStatus int

func (s ExitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// ExitWith returns the error that ends supctl with code, which is nil for 0.
func ExitWith(code int) error {
	if code == 0 {
		return nil
	}
	return ExitStatus(code)
}
