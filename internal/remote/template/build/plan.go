package build

import (
	"net/http"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/template"
	"github.com/cordon/cordon/internal/remote/template/recipe"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	maxSteps = 1000
	// maxStartup bounds the variables and the start and ready commands, which are stored with each sandbox.
	maxStartup = 16 << 10
	// sdkBaseImage is what the SDK names when a template says nothing else.
	sdkBaseImage = "e2bdev/base"
)

// plan is what a client asks to have built.
type plan struct {
	FromImage    string        `json:"fromImage"`
	Login        *login        `json:"fromImageRegistry"`
	FromTemplate string        `json:"fromTemplate"`
	Steps        []recipe.Step `json:"steps"`
	StartCmd     string        `json:"startCmd"`
	ReadyCmd     string        `json:"readyCmd"`
	// Force bypasses a cache of steps. Every build runs every step.
	Force bool `json:"force"`

	// pull is set by check, for a plan that starts from a registry's image.
	pull *cordonv1.PullImageRequest
}

type login struct {
	Type           string `json:"type"`
	Username       string `json:"username"`
	Password       string `json:"password"`
	ServiceAccount string `json:"serviceAccountJson"`
	AWSKeyID       string `json:"awsAccessKeyId"`
	AWSKey         string `json:"awsSecretAccessKey"`
	AWSRegion      string `json:"awsRegion"`
}

// check refuses what cannot be built, and settles where the build starts: at FromTemplate, or else at pull.
func (p *plan) check(key *keys.Key) (err error) {
	switch {
	case (p.FromImage == "") == (p.FromTemplate == ""):
		return web.Invalid("give either fromImage or fromTemplate")
	case len(p.Steps) > maxSteps:
		return web.Invalid("a build can have %d steps", maxSteps)
	case len(p.StartCmd)+len(p.ReadyCmd) > maxStartup:
		return web.Invalid("startCmd and readyCmd can have %d bytes together", maxStartup)
	}
	for i, step := range p.Steps {
		if err := step.Check(); err != nil {
			return web.Invalid("step %d: %v", i+1, err)
		}
	}
	if _, named := key.Templates[p.FromImage]; named {
		p.FromTemplate = p.FromImage
	} else if strings.TrimSuffix(p.FromImage, ":latest") == sdkBaseImage {
		p.FromTemplate = template.Base
	}
	if p.FromTemplate == "" {
		p.pull, err = pullFor(key, p.FromImage, p.Login)
	}
	return err
}

// pullFor returns the pull of an image that a key has named. The supervisor's store is every key's, so
// the registry must serve all of the image, on this login, whatever is stored.
func pullFor(key *keys.Key, image string, login *login) (*cordonv1.PullImageRequest, error) {
	ref, err := name.ParseReference(image)
	if err != nil || strings.ContainsAny(image[:1], "/.~") {
		return nil, web.Invalid("fromImage: %.200q is not of the form [REGISTRY/]NAME[:TAG][@sha256:HEX]", image)
	}
	host := ref.Context().RegistryStr()
	listed := slices.ContainsFunc(key.Registries, func(entry string) bool {
		registry, err := name.NewRegistry(entry)
		return err == nil && strings.EqualFold(registry.RegistryStr(), host)
	})
	if !listed && !withinCeiling(key, host) {
		return nil, web.Errorf(http.StatusForbidden, "fromImage: this key may not reach the registry %s; the operator can add it to the key's registries", host)
	}
	pull := &cordonv1.PullImageRequest{Image: &cordonv1.Image{Reference: ref.Name()}, Verify: true, PublicOnly: !listed}
	switch {
	case login == nil:
	case login.Type == "registry":
		pull.Credentials = &cordonv1.RegistryCredentials{Username: login.Username, Password: login.Password}
	case login.Type == "gcp":
		pull.Credentials = &cordonv1.RegistryCredentials{Username: "_json_key", Password: login.ServiceAccount}
	case login.Type == "aws":
		return nil, web.Unsupported("fromAWSRegistry", "use fromImage with the username AWS, and the password that `aws ecr get-login-password` prints")
	default:
		return nil, web.Invalid("fromImageRegistry: the type %.64q is not supported", login.Type)
	}
	return pull, nil
}

func withinCeiling(key *keys.Key, host string) bool {
	if !strings.Contains(strings.TrimPrefix(host, "["), ":") || strings.HasSuffix(host, "]") {
		host += ":443"
	}
	rule, _, err := policy.Parse(host)
	return err == nil && key.Network.Policy().Grantor().Permits(rule)
}
