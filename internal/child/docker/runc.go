package docker

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/trustmsg"
)

// A container sees the certificates in its /dev, so that a build leaves no trace of them in its image.
const (
	authority       = trustmsg.Dir + "/ca.pem"
	authorityInside = "/dev/cordon-ca.pem"
	bundleInside    = "/dev/cordon-bundle.pem"
)

// runRunc becomes the image's runc, once the container or process that it is to start trusts the sandbox's authority.
func runRunc(args []string) error {
	if _, err := os.Stat(authority); err == nil {
		if err := addTrust(args); err != nil {
			return fmt.Errorf("give the container the sandbox's CA: %w", err)
		}
	}
	search := slices.DeleteFunc(filepath.SplitList(os.Getenv("PATH")), func(dir string) bool { return dir == wrapperDir })
	if err := os.Setenv("PATH", strings.Join(search, ":")); err != nil {
		return err
	}
	runc, err := exec.LookPath("runc")
	if err != nil {
		return err
	}
	return unix.Exec(runc, append([]string{runc}, args...), os.Environ())
}

func addTrust(args []string) error {
	if n := slices.Index(args, "--process"); n >= 0 && n+1 < len(args) {
		return edit(args[n+1], func(p *specs.Process) { p.Env = withTrust(p.Env) })
	}
	n := slices.Index(args, "--bundle")
	if n < 0 || n+1 == len(args) {
		return nil
	}
	return edit(filepath.Join(args[n+1], "config.json"), func(spec *specs.Spec) {
		bundle := cmp.Or(os.Getenv("SSL_CERT_FILE"), cacerts.Bundle())
		for target, source := range map[string]string{authorityInside: authority, bundleInside: bundle} {
			spec.Mounts = append(spec.Mounts, specs.Mount{Type: "bind", Source: source, Destination: target, Options: []string{"bind", "ro"}})
		}
		if spec.Process != nil {
			spec.Process.Env = withTrust(spec.Process.Env)
		}
	})
}

// withTrust adds the variables by which programs find certificates, but for those that are set.
func withTrust(env []string) []string {
	add := func(file string, names ...string) {
		for _, name := range names {
			if !slices.ContainsFunc(env, func(variable string) bool { return strings.HasPrefix(variable, name+"=") }) {
				env = append(env, name+"="+file)
			}
		}
	}
	add(bundleInside, "SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CARGO_HTTP_CAINFO")
	add(authorityInside, "NODE_EXTRA_CA_CERTS", "DENO_CERT")
	return env
}

// edit changes a file of JSON.
func edit[T any](name string, change func(*T)) error {
	var value T
	text, err := os.ReadFile(name)
	if err == nil {
		err = json.Unmarshal(text, &value)
	}
	if err != nil {
		return err
	}
	change(&value)
	if text, err = json.Marshal(value); err != nil {
		return err
	}
	return os.WriteFile(name, text, 0o600)
}
