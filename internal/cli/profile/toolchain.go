package profile

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/toolchain"
)

// addToolchain adds what the caller's tool has answered to the spec.
func (a *applier) addToolchain(ctx context.Context, p *Profile, answer *toolchain.Answer) (err error) {
	hosts := slices.Clone(answer.Hosts)
	for _, secret := range answer.Secrets {
		if answer.Certificates != nil {
			if secret.CaFile, err = a.store.file(string(answer.Certificates)); err != nil {
				return err
			}
		}
		if err := a.addSecret(p, secret, answer.Login); err != nil {
			return err
		}
		hosts = append(hosts, secret.GetHosts()[0])
	}
	// In the mode public, these rules would narrow nothing, and each would get a notice.
	if a.spec.GetNetwork().GetMode() != cordonv1.NetworkMode_NETWORK_MODE_PUBLIC {
		a.allow(answer.Rules...)
	}
	if a.allow(answer.Hosts...) {
		for _, hostPort := range hosts {
			// A host that a public registry names gets no access to the caller's own network.
			if registry := answer.NamedBy[hostPort]; registry == "" || slices.ContainsFunc(resolve(ctx, registry), isLocal) {
				host, _, _ := net.SplitHostPort(hostPort)
				a.allowIntranet(ctx, host)
			}
		}
	}
	for name, value := range answer.Env {
		if value != "" {
			a.setEnv(name, value)
		}
	}
	maps.Copy(a.files, answer.Files)
	for _, dir := range answer.Dirs {
		a.install.Show(dir)
	}
	a.sensitive, a.Notices = append(a.sensitive, answer.Sensitive...), append(a.Notices, answer.Notices...)
	return a.addGitConfig(answer.GitConfig)
}

// addGitConfig gives git settings in variables, after any that the spec's variables give already.
func (a *applier) addGitConfig(settings [][2]string) error {
	const counter = "GIT_CONFIG_COUNT"
	for _, setting := range settings {
		n, err := strconv.ParseUint("0"+a.spec.Env[counter], 10, 16)
		if err != nil {
			return fmt.Errorf("the variable %s is not a number", counter)
		}
		a.spec.Env[fmt.Sprint("GIT_CONFIG_KEY_", n)], a.spec.Env[fmt.Sprint("GIT_CONFIG_VALUE_", n)] = setting[0], setting[1]
		a.spec.Env[counter] = strconv.FormatUint(n+1, 10)
	}
	return nil
}
