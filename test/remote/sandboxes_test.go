//go:build remote

package remote

import (
	"testing"

	"github.com/cordon/cordon/test/remote/rig"
)

func TestTheSDKManagesSandboxes(t *testing.T) {
	rig.Start(t).TestSDKs("sandboxes.test.mjs")
}
