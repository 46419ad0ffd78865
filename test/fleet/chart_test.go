//go:build fleet

package fleet

import (
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/kube"
	"github.com/cordon/cordon/test/testenv"
)

const (
	pagePath = "docs/fleet.md"
	// everyValue turns on each part of the chart that is off by default.
	everyValue = "tls.secret=tls,tls.behindProxy=false,domain=a.test,registry.secret=login,caConfigMap=ca,peers.secret=peers,api.metrics=true," +
		"api.args={--max-connections=9},priorityClassName=system-node-critical,service.type=LoadBalancer,service.annotations.a=b," +
		"imagePullSecrets[0].name=pull,tolerations[0].operator=Exists"
)

// daemonSet is what the tests read of one.
type daemonSet struct {
	Spec struct {
		Template struct {
			Spec struct {
				Containers     []struct{ Command, Args []string }
				InitContainers []struct{ Command []string } `yaml:"initContainers"`
			}
		}
	}
}

func TestAnAPIServerTakesTheChart(t *testing.T) {
	testenv.RequireTool(t, "helm")
	c := kube.Start(t, kube.Admin(t), "--disable-admission-plugins=ServiceAccount")
	helm := func(verb string, args ...string) harness.Result {
		return c.Host("helm", append([]string{verb, "cordon", "deploy/helm/cordon", "--set", requiredValues}, args...)...)
	}
	kubectl := func(args ...string) string { return c.Host("kubectl", args...).OK() }
	c.Host("helm", "lint", "--strict", "deploy/helm/cordon", "--set", requiredValues).OK()

	for _, values := range []string{requiredValues, everyValue} {
		// kubectl refuses a field that the server does not know.
		c.Input(helm("template", "--set", values).OK()).Host("kubectl", "create", "--dry-run=server", "--filename=-").
			WantCode(0).WantNowhere("Warning").WantOutHas("daemonset.apps/cordon-api created", "daemonset.apps/cordon-supervisor created")

		// The programs know the flags that they are given. They read those before --help.
		var api, supervisor daemonSet
		harness.Check(t, yaml.Unmarshal([]byte(helm("template", "--set", values, "--show-only", "templates/api.yaml").OK()), &api))
		_, text, _ := strings.Cut(helm("template", "--show-only", "templates/supervisor.yaml").OK(), "kind: DaemonSet")
		harness.Check(t, yaml.Unmarshal([]byte(text), &supervisor))
		pod := api.Spec.Template.Spec
		for _, argv := range [][]string{
			append(pod.Containers[0].Command, pod.Containers[0].Args...), pod.InitContainers[0].Command,
			append([]string{"supervisor"}, supervisor.Spec.Template.Spec.Containers[0].Args...),
		} {
			c.Host(harness.Binary(t, argv[0]), append(argv[1:], "--help")...).OK()
			c.Host(harness.Binary(t, argv[0]), append(argv[1:], "--misspelt", "--help")...).WantCode(1)
		}
	}
	for value, says := range map[string]string{
		"image=": "set image", "baseImage=": "set baseImage", "registry.repository=": "set registry.repository",
		"tls.behindProxy=false": "in the clear", "tls.secret=both": "in the clear", "tsl.secret=x": "tsl", "registry.secrets=x": "secrets",
	} {
		helm("template", "--set", value).WantCode(1).WantErr(says)
	}

	helm("install").OK()
	dir := c.TempDir(harness.File{Name: "config", Content: kubectl("get", "configmap", "cordon-supervisor", `--output=jsonpath={.data.config\.yaml}`)})
	policy, err := config.Load(dir + "/config")
	harness.Check(t, err)
	if !policy.GVisor.Required {
		t.Error("gVisor is not required by default")
	}

	for question, answer := range map[string]string{
		"watch endpointslices": "yes", "watch nodes": "yes", "list endpointslices -n kube-system": "no",
		"update endpointslices": "no", "patch nodes": "no", "get secrets": "no", "create pods": "no",
	} {
		c.Script("kubectl auth can-i --as system:serviceaccount:default:cordon-api " + question + " || true").WantOut(answer + "\n")
	}

	peers := func() string { return kubectl("get", "secret", "cordon-peers", "--output=jsonpath={.data}") }
	before := peers()
	if helm("upgrade", "--set", "image=registry.wild.test/cordon:next").OK(); peers() != before {
		t.Error("an upgrade replaces the nodes' certificate, so that old and new Pods cannot call each other")
	}
}
