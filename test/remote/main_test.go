//go:build remote

// Package remote tests cordon-api with E2B's own SDKs, at the versions in package.json.
package remote

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func TestMain(m *testing.M) { harness.MainIsolated(m) }
