package truststore

import (
	"bytes"
	"cmp"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/trustmsg"
)

// namesCertificates reports whether a variable is one that names a PEM file of authorities.
func namesCertificates(name string) bool {
	// npm and Yarn take theirs in any case.
	return slices.Contains([]string{"npm_config_cafile", "yarn_cafile", "yarn_https_ca_file_path"}, strings.ToLower(name)) || slices.Contains([]string{
		"AWS_CA_BUNDLE", "BUNDLE_SSL_CA_CERT", "CARGO_HTTP_CAINFO", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", "CODEX_CA_CERTIFICATE", "COMPOSER_CAFILE",
		"CURL_CA_BUNDLE", "DENO_CERT", "GIT_SSL_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "HEX_CACERTS_PATH", "HTTPLIB2_CA_CERTS",
		"NIX_SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PERL_LWP_SSL_CA_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE",
	}, name)
}

// updateVariables points each variable that names certificates at a file that also has the
// authority, and sets those that programs with roots of their own need.
func (in *installer) updateVariables(bundle string) {
	for _, name := range slices.Sorted(maps.Keys(in.Env)) {
		if value := in.Env[name]; value != "" && namesCertificates(name) {
			file, err := in.withAuthority(value)
			if in.note(name+"="+value, err); err == nil {
				in.set[name] = file
			}
		}
	}
	defaults := map[string]string{
		"SSL_CERT_FILE": bundle, "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": bundle,
		"REQUESTS_CA_BUNDLE": in.requestsBundle(bundle),
		// These two add to their programs' own roots.
		"NODE_EXTRA_CA_CERTS": authorityPath, "DENO_CERT": authorityPath,
	}
	// git ignores SSL_CERT_FILE. Its own variable overrides its config, so that is a last resort.
	if bundle == bundlePath || in.lacksHashedName() || in.hasOwnGit() {
		defaults["GIT_SSL_CAINFO"] = in.join("git.pem", bundle, in.bundlesIn(gitSettings()))
	}
	for name, value := range defaults {
		if in.Env[name] == "" {
			in.set[name] = value
		}
	}
}

// requestsBundle returns the file for Python's requests, where its variable is not set.
func (in *installer) requestsBundle(bundle string) string {
	// requests falls back on curl's variable.
	if file := cmp.Or(in.set["CURL_CA_BUNDLE"], in.Env["CURL_CA_BUNDLE"]); file != "" {
		return file
	}
	// pip lets this variable override its own setting, so the file must have those certificates too.
	files := in.bundlesIn(pipSettings())
	if file := in.set["PIP_CERT"]; file != "" {
		files = append(files, file)
	}
	return in.join("requests.pem", bundle, files)
}

// join returns the path of a file with the certificates of a bundle and of further files.
func (in *installer) join(name, bundle string, files []string) string {
	base, _ := readFile(bundle)
	var more []byte
	for _, file := range files {
		if text, _ := readFile(file); !bytes.Equal(text, base) && len(more) < maxFileBytes {
			more = append(more, cacerts.Only(text)...)
		}
	}
	if len(more) == 0 {
		return bundle
	}
	joined := trustmsg.Dir + "/" + name
	all, _ := in.authority.addToBundle(append(base, more...))
	if err := in.save(joined, all); err != nil {
		in.note(joined, err)
		return bundle
	}
	return joined
}

// hasOwnGit reports whether the git on PATH is not the system's. Others, such as conda's, have roots of their own.
func (in *installer) hasOwnGit() bool {
	found := in.onPath("git")
	return len(found) > 0 && !slices.Contains([]string{"/bin", "/usr/bin", "/usr/local/bin"}, path.Dir(found[0]))
}

// onPath returns each program of a name that PATH leads to, without links.
func (in *installer) onPath(program string) (found []string) {
	for _, dir := range filepath.SplitList(in.Env["PATH"]) {
		if name, err := in.resolve(path.Join(dir, program)); err == nil {
			found = append(found, name)
		}
	}
	return found
}

// resolve returns the path, without links, of a file that a variable names.
func (in *installer) resolve(name string) (string, error) {
	if !path.IsAbs(name) {
		name = path.Join(cmp.Or(in.Workspace, in.Root.Account.Home), name)
	}
	return filepath.EvalSymlinks(name)
}

// withAuthority returns the path of a file that has the certificates in name, and the authority.
func (in *installer) withAuthority(name string) (string, error) {
	resolved, err := in.resolve(name)
	if err != nil {
		return "", err
	}
	text, err := readFile(resolved)
	if err != nil {
		return "", err
	}
	// A system bundle has the authority by now, and keeps its name so that later changes to it count.
	if resolved == authorityPath || in.seen[resolved] && bytes.HasSuffix(text, in.authority.pem) {
		return name, nil
	}
	changed, _ := in.authority.addToBundle(cacerts.Only(text))
	return copyPath(resolved), in.save(copyPath(resolved), changed)
}
