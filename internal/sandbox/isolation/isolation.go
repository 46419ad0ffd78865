// Package isolation reports on a sandbox's confinement, as the kernel has it. It runs in the supervisor, as root.
package isolation

import (
	"errors"
	"strings"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/sandbox/network"
)

// Verdict says that a sandbox is confined, or why that is not known.
type Verdict int

// The verdicts, numbered as in the API.
const (
	Confined Verdict = iota
	NoSuchSandbox
	StillStarting
	LaunchFailed
	HasEnded
	ReadBackFailed
	Mismatch
)

// A Report is on a sandbox's confinement.
type Report struct {
	Reason  Verdict
	Message string
	Advice  []advice.Advice
	// Mechanisms is nil if they could not be read.
	Mechanisms *Mechanisms
}

// Mechanisms are what the kernel says of a sandbox.
type Mechanisms struct {
	backend.Confinement
	Network egress.Report
}

// Read compares an instance and its network with what was asked for.
func Read(instance backend.Running, behind network.Network) (report Report) {
	confinement, differences, err := instance.Inspect()
	rules, networkErr := behind.Inspect()
	if err = errors.Join(err, networkErr); err != nil {
		report = Report{Reason: ReadBackFailed, Message: "cannot read the sandbox's state from the kernel: " + err.Error()}
	} else {
		report.Mechanisms = &Mechanisms{*confinement, rules}
		if differences = append(differences, rules.Mismatches...); len(differences) > 0 {
			report.Reason, report.Message = Mismatch, strings.Join(differences, "; ")
		}
	}
	return report
}
