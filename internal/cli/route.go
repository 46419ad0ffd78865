package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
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
			spec.Routes[i].RewriteUrls = r.GetRewriteUrls() // a merge passes over false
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

// parseRoute quotes nothing that could be a secret given by mistake.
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
func routeKey(r *cordonv1.Route, key string) flagFunc {
	return map[string]flagFunc{
		"name": setString(&r.Name), "url": setString(&r.Url), "header": setString(&r.Header), "user": setString(&r.Username),
		"method": appendString(&r.Methods), "path": appendString(&r.Paths),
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
			r.Secret, err = secretInFile(v)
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
		"rewrite-urls": func(v string) error { return applyBool(&r.RewriteUrls, v) },
	}[key]
}

// secretInFile leaves a file to the supervisor, which can read it again. A pipe, as
// from a password manager, or one of this process's descriptors, is read here.
func secretInFile(name string) (*cordonv1.Secret, error) {
	path, err := specfile.HostPath(name, ".")
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) && !strings.Contains(name, "/") {
		// Not quoted, nor sent on: it may be the secret itself.
		return nil, errors.New("there is no such file in the current directory; give the path of a file that holds the secret")
	}
	if ours := path == "/dev/stdin" || strings.HasPrefix(path, "/dev/fd/"); !ours && (err != nil || info.Mode()&os.ModeNamedPipe == 0) {
		return &cordonv1.Secret{Source: &cordonv1.Secret_File{File: path}}, nil
	}
	file := os.Stdin // which another user may have opened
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

func (a *app) rotateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "rotate ID ROUTE [flags]",
		Short:   "Replace the secret of a running sandbox's route",
		Long:    "Rotate gives a route a new secret, which every later request carries.\nWith no flag, the file that the route was launched with is read again.",
		Example: "  supctl rotate dev api --env API_KEY\n  pass show api | supctl rotate dev api --file /dev/stdin",
		Args:    operands("ID", "ROUTE"),
	}
	var env, file string
	cmd.Flags().Var(setString(&env), "env", "take the secret from the variable `NAME`")
	cmd.Flags().Var(setString(&file), "file", "take the secret from `FILE`")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		var secret *cordonv1.Secret
		switch {
		case env != "" && file != "":
			return usagef("give only one of --env and --file")
		case env != "":
			secret, err = client.SecretFromEnv(env)
		case file != "":
			secret, err = secretInFile(file)
		}
		if err != nil {
			return err
		}
		return a.client.Sandbox(args[0]).RotateSecret(cmd.Context(), args[1], secret)
	}
	return cmd
}

func routeUsageTable(routes []*cordonv1.RouteUsage) (t table) {
	if len(routes) > 0 {
		t.row("ROUTE", "REQUESTS", "REFUSED", "TX-BYTES", "RX-BYTES", "TOKENS-IN", "TOKENS-OUT", "ESTIMATED", "BUDGET")
	}
	for _, r := range routes {
		t.row(r.GetName(), r.GetRequests(), r.GetRefusedRequests(), r.GetTxBytes(), r.GetRxBytes(),
			r.GetInputTokens(), r.GetOutputTokens(), r.GetEstimatedTokens(), choose(r.GetMaxTokens() == 0, "-", fmt.Sprint(r.GetMaxTokens())))
	}
	return t
}

func describeRoutes(routes []*cordonv1.Route) (lines []string) {
	for _, r := range routes {
		parts := []string{fmt.Sprintf("/%s/ to %s, with %s from %s", r.GetName(), r.GetUrl(), r.GetHeader(), cmp.Or(r.GetSecret().GetFile(), "the client"))}
		if name := r.GetSecret().GetOperator(); name != "" {
			parts[0] = fmt.Sprintf("/%s/ to the operator's route %s", r.GetName(), name)
		}
		if scope := slices.Concat(r.GetMethods(), r.GetPaths()); len(scope) > 0 {
			parts = append(parts, "only "+strings.Join(scope, " "))
		}
		if r.GetMaxTokens() > 0 {
			parts = append(parts, "at most "+plural(r.GetMaxTokens(), "token"))
		}
		lines = append(lines, strings.Join(parts, "; "))
	}
	return lines
}
