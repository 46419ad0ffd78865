package harness

import (
	"cmp"
	"os"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/test/testenv"
)

const (
	// runscVariable names the runsc that every supervisor is given.
	runscVariable = "CORDON_TEST_RUNSC"
	// isolationVariable, if it is "gvisor", makes every supervisor require that of all its callers.
	isolationVariable = "CORDON_TEST_ISOLATION"
)

// UnderGVisor reports whether every sandbox runs under gVisor, whatever the test asks for.
func UnderGVisor() bool { return os.Getenv(isolationVariable) == "gvisor" }

// HasRunsc reports whether the tests have been given a runsc.
func HasRunsc() bool { return os.Getenv(runscVariable) != "" }

// Runsc returns the path of the tested runsc. Without one the test skips.
func Runsc(t testing.TB) string {
	t.Helper()
	if !HasRunsc() {
		testenv.RunsElsewhere(t, "test-gvisor", "it needs gVisor")
	}
	return os.Getenv(runscVariable)
}

// withGVisor adds the environment's gvisor key to a config that is valid and lacks one.
func withGVisor(t testing.TB, config string) string {
	t.Helper()
	config = cmp.Or(config, "{}")
	var keys map[string]yaml.Node
	if !HasRunsc() || yaml.Unmarshal([]byte(config), &keys) != nil || keys == nil || keys["gvisor"].Kind != 0 {
		return config
	}
	var settings yaml.Node
	Check(t, settings.Encode(map[string]any{"runsc": Runsc(t), "required": UnderGVisor()}))
	keys["gvisor"] = settings
	text, err := yaml.Marshal(keys)
	Check(t, err)
	return string(text)
}
