package specflag

import (
	"errors"
	"fmt"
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

// parseRoute reads the value of --route, and also returns which keys it gives. Its errors
// quote no value, since one could be a secret given by mistake.
func parseRoute(text string) (r *cordonv1.Route, given map[string]bool, err error) {
	r, given = &cordonv1.Route{}, map[string]bool{}
	for i, pair := range strings.Split(text, ",") {
		key, value, _ := strings.Cut(pair, "=")
		key = strings.ReplaceAll(key, "_", "-")
		set := routeKey(r, key)
		switch isSecret := key == "env" || key == "file" || key == "operator"; {
		case set == nil:
			return nil, nil, fmt.Errorf("part %d is not KEY=VALUE with one of the keys name, url, header, form, user, env, file, operator, ca, method, path, max-tokens and rewrite-urls", i+1)
		case value == "":
			return nil, nil, fmt.Errorf("%s has no value", key)
		case isSecret && r.Secret != nil:
			return nil, nil, errors.New("give only one of env, file and operator")
		case given[key] && key != "method" && key != "path":
			return nil, nil, fmt.Errorf("%s is given twice", key)
		}
		given[key] = true
		if err := set(value); err != nil {
			return nil, nil, fmt.Errorf("%s: %w", key, err)
		}
	}
	if r.GetName() == "" {
		return nil, nil, errors.New("a name is required, as in name=api,url=https://api.example.com,env=API_KEY")
	}
	return r, given, nil
}

// routeKey returns what sets a key of --route, or nil if there is no such key.
func routeKey(r *cordonv1.Route, key string) cmdline.Func {
	return map[string]cmdline.Func{
		"name": cmdline.SetString(&r.Name), "url": cmdline.SetString(&r.Url), "header": cmdline.SetString(&r.Header), "user": cmdline.SetString(&r.Username),
		"method": cmdline.AppendString(&r.Methods), "path": cmdline.AppendString(&r.Paths),
		"form": func(v string) error {
			n, err := specfile.ParseEnum(cordonv1.SecretForm(0).Descriptor(), v)
			r.Form = cordonv1.SecretForm(n)
			return err
		},
		"env": func(v string) error {
			r.Secret = &cordonv1.Secret{Source: &cordonv1.Secret_Env{Env: v}}
			return nil
		},
		"file": func(v string) (err error) {
			r.Secret, err = SecretInFile(v)
			return err
		},
		"operator": func(v string) error {
			r.Secret = &cordonv1.Secret{Source: &cordonv1.Secret_Operator{Operator: v}}
			return nil
		},
		"ca": func(v string) (err error) {
			r.CaFile, err = specfile.HostPath(v, ".")
			return err
		},
		"max-tokens": func(v string) (err error) {
			if r.MaxTokens, err = strconv.ParseUint(v, 10, 64); err != nil || r.MaxTokens == 0 {
				return errors.New("want a whole number above 0")
			}
			return nil
		},
		"rewrite-urls": func(v string) (err error) {
			r.RewriteUrls, err = parseBool(v)
			return err
		},
	}[key]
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
