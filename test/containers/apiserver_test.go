//go:build containers

package containers

import (
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/kube"
)

func TestAnAPIServerTakesTheManifests(t *testing.T) {
	t.Parallel()
	h := newHost(t)
	// No controller makes a namespace's default account.
	h.Caller = kube.Start(t, h.Caller, "--disable-admission-plugins=ServiceAccount").Caller
	t.Log(h.Host("kube-apiserver", "--version").OK())
	h.run(harness.ReadPage(t, pagePath).Block("sh", "kubectl")).WantCode(0).WantNowhere("Warning").
		WantOutHas("pod/cordon created", "daemonset.apps/cordon created", "pod/cordon-client created")

	h.Script(`for level in privileged baseline restricted; do
		kubectl create namespace $level; kubectl label namespace $level pod-security.kubernetes.io/enforce=$level
	done`).OK()
	try := func(level, manifest string) harness.Result {
		return h.Input(manifest).Host("kubectl", "create", "--namespace", level, "--dry-run=server", "--filename=-")
	}
	for _, name := range []string{"pod.yaml", "daemonset.yaml", "client.yaml"} {
		misspelt := strings.Replace(readManifest(t, name), "readOnlyRootFilesystem", "readOnlyRootFileSystem", 1)
		try("privileged", misspelt).WantCode(1).WantErr("unknown field", "securityContext.readOnlyRootFileSystem")
	}
	pod := readManifest(t, "pod.yaml")
	try("baseline", pod).WantCode(1).WantErr("violates PodSecurity", "SYS_ADMIN")
	try("restricted", agentAlone(t, pod)).WantCode(0).WantOutHas("pod/agent created")
}

// agentAlone returns pod.yaml's Pod without the supervisor.
func agentAlone(t *testing.T, manifest string) string {
	t.Helper()
	_, text, _ := strings.Cut(manifest, "---\n")
	var pod map[string]any
	harness.Check(t, yaml.Unmarshal([]byte(text), &pod))
	spec := pod["spec"].(map[string]any)
	pod["metadata"], spec["containers"] = map[string]string{"name": "agent"}, spec["containers"].([]any)[1:]
	alone, err := yaml.Marshal(pod)
	harness.Check(t, err)
	return string(alone)
}
