package gate_test

import (
	"fmt"

	"github.com/cordon/cordon/client/gate"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func ExampleGate_Decide() {
	g := gate.Gate{Preset: gate.AllowShell, Tools: map[string]gate.Setting{"edit": gate.ToolAsk}}
	// A runtime gets this from Sandbox.Isolation or Runs.Lookup, for each call.
	report := &cordonv1.Isolation{Status: cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED}

	for _, call := range []gate.Call{
		{Tool: "bash", Kind: gate.KindShell, Script: "make test"},
		{Tool: "bash", Kind: gate.KindShell, Script: "cd src && rm -rf .."},
		{Tool: "edit", Kind: gate.KindFile},
		{Tool: "fetch", Kind: gate.KindNetwork},
	} {
		decision := g.Decide(call, report)
		fmt.Printf("%v: %s\n", decision.Verdict, decision.Reason)
	}
	// Output:
	// allow: the preset allows it
	// deny: the command deletes the whole workspace
	// review: the tool edit is set to ask
	// review: network tools need review
}
