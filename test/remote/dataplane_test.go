//go:build remote

package remote

import (
	"testing"

	"github.com/cordon/cordon/test/remote/rig"
)

func TestTheSDKRunsCommands(t *testing.T) { rig.Start(t).TestSDKs("commands.test.mjs") }

func TestTheSDKUsesFiles(t *testing.T) { rig.Start(t).TestSDKs("files.test.mjs") }

func TestTheSDKReachesPorts(t *testing.T) { rig.Start(t).TestSDKs("ports.test.mjs") }
