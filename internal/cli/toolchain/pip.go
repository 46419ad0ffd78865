package toolchain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"html"
	"net/http"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/cli/userenv"
)

// withoutPathFiles is Python code that runs a script with the site directories on the path, but
// ignores their .pth files. An editable install's .pth file puts the repository on the path, and
// Python would then run a sitecustomize.py from there, or any module that pip tries to import.
const withoutPathFiles = `import runpy, site, sys; site.addsitedir = lambda name, *_, **__: sys.path.append(name); site.main(); ` +
	`del sys.argv[0]; runpy.run_path(sys.argv[0], run_name="__main__")`

func (q *query) runPip(ctx context.Context, args ...string) (string, error) {
	env, python := q.env.With(map[string]string{"COLUMNS": "1000"}), q.env.Interpreter(q.program)
	if _, err := os.Stat(path.Join(q.program, "../../pyvenv.cfg")); err == nil && path.Base(python) == "sh" {
		// pip's script starts with sh if its virtual environment is relocatable or has a
		// long path.
		python = path.Join(q.program, "../python")
	}
	if name := path.Base(python); !strings.HasPrefix(name, "python") && !strings.HasPrefix(name, "pypy") {
		return q.output(ctx, env, q.program, args...)
	}
	command := append([]string{q.program}, args...)
	out, err := q.output(ctx, env, python, append([]string{"-S", "-c", withoutPathFiles}, command...)...)
	if failure, ok := errors.AsType[*userenv.CommandError](err); ok {
		failure.Command = command
	}
	return out, err
}

func (q *query) pip(ctx context.Context) error {
	shared := []string{"/etc/pip.conf", "/etc/xdg/pip/pip.conf", path.Join(q.program, "../../pip.conf")}
	personal := []string{path.Join(q.env.Dir("XDG_CONFIG_HOME", ".config"), "pip/pip.conf"), path.Join(q.env.Home(), ".pip/pip.conf")}
	if err := q.requireTrusted(slices.Concat(shared, personal)...); err != nil {
		return err
	}
	q.dependOn(q.env.Get("PIP_CONFIG_FILE"))
	out, err := q.runPip(ctx, "config", "list")
	if err != nil {
		return err
	}
	config := map[string]string{}
	for line := range strings.Lines(out) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		config[key] = strings.TrimSpace(strings.ReplaceAll(strings.Trim(value, `'"`), `\n`, " "))
	}
	setting := func(key string) string {
		return cmp.Or(config[":env:."+key], config["install."+key], config["global."+key])
	}
	for _, file := range shared {
		q.read(file)
	}
	if err := q.useCertificates([]string{"PIP_CERT"}, setting("cert"), q.env.Get("REQUESTS_CA_BUNDLE"), q.env.Get("CURL_CA_BUNDLE"), q.env.Get("SSL_CERT_FILE")); err != nil {
		return err
	}
	index := cmp.Or(setting("index-url"), setting("pypi-url"))
	if index == "" {
		if index, err = q.pipDefault(ctx); err != nil {
			return err
		}
	}
	inside, added := strings.Fields(index+" "+setting("extra-index-url")), map[int]*registry{}
	for i, address := range inside {
		if strings.HasPrefix(address, "file:") || strings.HasPrefix(address, "/") {
			continue
		}
		r, err := q.add(address, q.netrc)
		if err != nil {
			return err
		}
		// Indexes keep their files beside "simple".
		if dir := pathPattern(r.url); strings.HasSuffix(dir, "simple") {
			r.allowPaths(path.Join(dir, "../**"))
		}
		// A star at the end is for the suffix ".metadata".
		r.allowPaths("/**/*-*.whl*", "/**/*-*.tar.gz*", "/**/*-*.zip")
		q.pipDownloads(ctx, r)
		added[i] = r
	}
	for i, r := range added {
		inside[i] = q.urlInside(r)
	}
	q.Env["PIP_INDEX_URL"], q.Env["PIP_EXTRA_INDEX_URL"] = inside[0], strings.Join(inside[1:], " ")
	q.Env["PIP_TRUSTED_HOST"], q.Env["PIP_DISABLE_PIP_VERSION_CHECK"] = setting("trusted-host"), "1"
	return nil
}

// pipDefault reads the index that pip was built with, which only its help shows.
func (q *query) pipDefault(ctx context.Context) (string, error) {
	help, err := q.runPip(ctx, "download", "--help")
	if err != nil {
		return "", err
	}
	match := regexp.MustCompile(`(?s)--index-url.*?\(default:?\s+(https?://[^\s)]+)`).FindStringSubmatch(help)
	if match == nil {
		return "", fmt.Errorf("%s does not say which index it uses; set one with `pip config set global.index-url URL`", q.program)
	}
	return match[1], nil
}

// pipDownloads finds the host of an index's files from the index's page for the project pip, or
// else from the page of the last project listed.
func (q *query) pipDownloads(ctx context.Context, r *registry) {
	page, err := q.fetch(ctx, r, http.MethodGet, r.url.JoinPath("pip/"))
	if err == nil && lastLink(page) == "" {
		if page, err = q.fetch(ctx, r, http.MethodGet, r.url.JoinPath("/")); err != nil {
			return
		}
		project, badLink := page.url.Parse(lastLink(page))
		if badLink != nil || lastLink(page) == "" || !r.serves(project) {
			return
		}
		page, err = q.fetch(ctx, r, http.MethodGet, project)
	}
	if err == nil {
		q.follow(ctx, r, page, lastLink(page))
	}
}

func lastLink(page reply) string {
	links := regexp.MustCompile(`<a\s[^>]*?href=["']([^"']+)`).FindAllStringSubmatch(page.body, -1)
	if links == nil {
		return ""
	}
	return html.UnescapeString(links[len(links)-1][1])
}
