package trust

import (
	"os"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/cli/specfile"
)

func load(t *testing.T, text string) (file specfile.File, path string) {
	t.Helper()
	dir := t.TempDir()
	path = dir + "/s.yaml"
	for _, err := range []error{os.MkdirAll(dir+"/sub/.git", 0o755), os.Mkdir(dir+"/.git", 0o755), os.Symlink("/etc", dir+"/out"), os.WriteFile(path, []byte(text), 0o644)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	file, err := specfile.LoadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return file, path
}

func TestWhatStaysInTheRepositoryNeedsNoTrust(t *testing.T) {
	file, path := load(t, `
name: a
labels: {a: b}
workspace: {source: ., target: /w, read_only: true, git: private, copy_on_write: true}
network: {mode: public, allow: [a.test, "*.a.test:443"], deny: [192.0.2.1], ask: true, ask_timeout: 1s, max_send_bytes: 1MB, max_send_bytes_per_host: 1MB}
limits: {memory_bytes: 1GiB, pids: 9, cpus: 1}
env: {A: b}
lifetime: {ends_with_client: true, max_age: 1h, idle_timeout: 1h}
filesystem: scoped
hide: [a]
protect: [b]
tmpfs: [{target: /t, size_bytes: 8MiB}]
layout: {outputs: {source: results, target: /o}, uploads: {}, skills: {pdf: {source: skills/pdf}}}
image: {source: rootfs, root: true}`)
	if r := Examine(path, file); r.Repository == "" || len(r.Asks) > 0 {
		t.Errorf("got %+v", r)
	}
}

func TestEachWayOutOfTheRepositoryIsListed(t *testing.T) {
	for text, want := range map[string]string{
		"workspace: {source: ..}":                     "workspace.source: ",
		"workspace: {source: out}":                    `leads to "/etc"`,
		"workspace: {source: .git}":                   "workspace.source: ",
		"workspace: {git: shared}":                    "workspace.git: shared",
		"mounts: [{source: /a, writable: true}]":      `mounts: {source: "/a", writable: true}`,
		"filesystem: full":                            "filesystem: full",
		"network: {allow: [a.test, 'LOCALHOST.:22']}": `network.allow: "LOCALHOST.:22"`,
		"network: {allow: ['http://127.0.0.1:80']}":   "network.allow: ",
		"network: {allow: [10.0.0.1]}":                "network.allow: ",
		"network: {allow_private: [10.0.0.0/8]}":      "network.allow_private: ",
		"broker: {upstream: 'unix:/a'}":               `broker.upstream: "unix:/a"`,
		"routes: [{name: a, secret: {env: KEY}}]":     `secret: {env: "KEY"}`,
		"routes: [{name: a, secret: {value: s3}}]":    "secret: {value: (not shown)}",
		"routes: [{name: a, url: 'https://a.test'}]":  "https://a.test",
		"user: {uid: 0}":                              "user: {}",
		"layout: {skills: {a: {source: /a}}}":         `layout.skills.source: "/a"`,
		"layout: {uploads: {source: .}}":              "layout.uploads.source: ",
		"layout: {uploads: {source: sub}}":            "layout.uploads.source: ",
		"image: {source: /a}":                         "image.source: ",
		"image: {reference: 'localhost:5000/a'}":      "image.reference: ",
		"profiles: [auto]":                            `profiles: "auto"`,
	} {
		file, path := load(t, text)
		if asks := Examine(path, file).Asks; len(asks) != 1 || !strings.Contains(asks[0], want) {
			t.Errorf("%s asks for %q; want %q", text, asks, want)
		}
	}
}

func TestKeyWithNoRuleReachesBeyond(t *testing.T) {
	file, _ := load(t, "workspace: {read_only: true}")
	c := checker{rules: rules()}
	delete(c.rules, "workspace.read_only")
	if c.message("", file.Spec.ProtoReflect()); len(c.asks) != 1 || c.asks[0] != "workspace.read_only: true" {
		t.Errorf("got %q", c.asks)
	}
}
