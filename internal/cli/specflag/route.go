package specflag

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/model/route"
)

const routeUsage = "add a credential outside the sandbox: `ROUTE` is name=N,url=URL,env=VAR|file=FILE[,header=H][,ca=FILE][,max-tokens=N]...; repeatable"

// applyRoute adds a route, or adjusts the one of that name.
func applyRoute(spec *cordonv1.Spec, value string) error {
	r, given, err := parseRoute(value)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(spec.Routes, func(old *cordonv1.Route) bool { return old.GetName() == r.GetName() }); i >= 0 {
		spec.Routes[i] = mergeRoute(spec.Routes[i], r)
		if given["rewrite-urls"] {
			spec.Routes[i].RewriteUrls = r.GetRewriteUrls() // proto.Merge skips false
		}
	} else {
		spec.Routes = append(spec.Routes, r)
	}
	return nil
}

// mergeRoute returns base with what over sets replaced.
func mergeRoute(base, over *cordonv1.Route) *cordonv1.Route {
	merged := proto.CloneOf(base)
	if over.GetSecret().GetOperator() != "" {
		merged.Url, merged.Header, merged.Form, merged.Username, merged.CaFile = "", "", 0, "", ""
	}
	if len(over.GetMethods()) > 0 {
		merged.Methods = nil
	}
	if len(over.GetPaths()) > 0 {
		merged.Paths = nil
	}
	proto.Merge(merged, over)
	return merged
}

// parseRoute reads the value of --route, and also returns which keys it gives.
func parseRoute(text string) (r *cordonv1.Route, given map[string]bool, err error) {
	r = &cordonv1.Route{}
	given, err = parsePairs(text, slices.Concat(
		[]pairKey{{name: "name", set: cmdline.SetString(&r.Name)}, {name: "url", set: cmdline.SetString(&r.Url)}},
		credentialKeys(r),
		[]pairKey{{name: "rewrite-urls", set: setBool(&r.RewriteUrls)}},
	))
	switch {
	case err != nil:
	case given["env"] && (given["file"] || given["operator"]) || given["file"] && given["operator"]:
		err = errors.New("give only one of env, file and operator")
	case r.GetName() == "":
		err = errors.New("a name is required, as in name=api,url=https://api.example.com,env=API_KEY")
	}
	return r, given, err
}

// credentialKeys returns the keys that --route and --secret share, which set the fields of r.
func credentialKeys(r *cordonv1.Route) []pairKey {
	return []pairKey{
		{name: "header", set: cmdline.SetString(&r.Header)},
		{name: "form", set: func(v string) error {
			n, err := specfile.ParseEnum(cordonv1.SecretForm(0).Descriptor(), v)
			r.Form = cordonv1.SecretForm(n)
			return err
		}},
		{name: "user", set: cmdline.SetString(&r.Username)},
		{name: "env", set: func(v string) error {
			r.Secret = &cordonv1.Secret{Source: &cordonv1.Secret_Env{Env: v}}
			return nil
		}},
		{name: "file", set: func(v string) (err error) {
			r.Secret, err = SecretInFile(v)
			return err
		}},
		{name: "operator", set: func(v string) error {
			r.Secret = &cordonv1.Secret{Source: &cordonv1.Secret_Operator{Operator: v}}
			return nil
		}},
		{name: "ca", set: func(v string) (err error) {
			r.CaFile, err = specfile.HostPath(v, ".")
			return err
		}},
		{name: "method", set: cmdline.AppendString(&r.Methods), repeats: true},
		{name: "path", set: cmdline.AppendString(&r.Paths), repeats: true},
		{name: "max-tokens", set: func(v string) (err error) {
			if r.MaxTokens, err = strconv.ParseUint(v, 10, 64); err != nil || r.MaxTokens == 0 {
				return errors.New("want a whole number above 0")
			}
			return nil
		}},
	}
}

// SecretInFile returns the secret for a file. A regular file is passed by path, so that
// the supervisor can read it again. A pipe or one of this process's descriptors is read
// here.
func SecretInFile(name string) (*cordonv1.Secret, error) {
	path, err := specfile.HostPath(name, ".")
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) && !strings.Contains(name, "/") {
		// The name is neither quoted nor sent, since it may be the secret itself.
		return nil, errors.New("there is no such file in the current directory; give the path of a file that holds the secret")
	}
	if ours := path == "/dev/stdin" || strings.HasPrefix(path, "/dev/fd/"); !ours && (err != nil || info.Mode()&os.ModeNamedPipe == 0) {
		return &cordonv1.Secret{Source: &cordonv1.Secret_File{File: path}}, nil
	}
	file := os.Stdin // not reopened, since another user may own it
	if path != "/dev/stdin" {
		if file, err = os.Open(path); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	text, err := io.ReadAll(io.LimitReader(file, route.MaxSecretBytes+1))
	if err != nil {
		return nil, err
	}
	secret, err := route.ParseSecret(string(text))
	return client.SecretValue(string(secret)), err
}
