//go:build fleet

package fleet

import (
	"fmt"
	"testing"

	"github.com/cordon/cordon/test/remote/rig"
)

// BenchmarkAnotherNode prints the SDK's times for one sandbox, through its own node and through another.
func BenchmarkAnotherNode(b *testing.B) {
	bob := startCluster(b).sdk(b, rig.Newest)
	fmt.Println(bob.Spawn(bob.Command("env", "node", "hop.mjs")).WaitFor(scriptTimeout).OK())
}
