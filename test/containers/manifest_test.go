//go:build containers

package containers

import (
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/test/harness"
)

const manifests = "deploy/containers/"

type probe struct{ Exec struct{ Command []string } }

// supervisorSpec is what the tests read of the supervisor's container.
type supervisorSpec struct {
	SecurityContext struct{ Capabilities struct{ Add []string } } `yaml:"securityContext"`

	Startup   probe `yaml:"startupProbe"`
	Readiness probe `yaml:"readinessProbe"`
	Liveness  probe `yaml:"livenessProbe"`
}

func readManifest(t *testing.T, name string) string {
	t.Helper()
	return harness.ReadFile(t, harness.Checkout(t, manifests+name))
}

// daemonPod returns daemonset.yaml with the Pod that a node would get in the
// place of the DaemonSet, which podman 4.3 does not know.
func daemonPod(t *testing.T) string {
	t.Helper()
	config, set, _ := strings.Cut(readManifest(t, "daemonset.yaml"), "---\n")
	var parsed struct {
		Spec struct{ Template struct{ Spec any } }
	}
	harness.Check(t, yaml.Unmarshal([]byte(set), &parsed))
	pod, err := yaml.Marshal(map[string]any{"apiVersion": "v1", "kind": "Pod", "spec": parsed.Spec.Template.Spec, "metadata": map[string]any{
		"name": "node", "annotations": map[string]string{"container.apparmor.security.beta.kubernetes.io/supervisor": "unconfined"},
	}})
	harness.Check(t, err)
	return config + "---\n" + string(pod)
}

// supervisorOf takes a ConfigMap followed by a Pod.
func supervisorOf(t *testing.T, manifest string) supervisorSpec {
	t.Helper()
	_, text, _ := strings.Cut(manifest, "---\n")
	var pod struct {
		Spec struct{ Containers []supervisorSpec }
	}
	harness.Check(t, yaml.Unmarshal([]byte(text), &pod))
	return pod.Spec.Containers[0]
}
