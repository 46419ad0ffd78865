package cow

import (
	"path"
	"slices"
	"strings"
)

// Flags that do not come from a file's name.
const (
	flagExecutable = "executable"
	flagLinkOut    = "link-out"
)

type nameRule struct {
	flag     string
	patterns []string
}

// nameRules say which names the host's tools execute or obey. A pattern is in
// lower case, and matches any one element of a path: so it covers a directory's
// contents, and a link in the directory's place.
func nameRules() []nameRule {
	return []nameRule{
		// A directory with a HEAD may be a bare repository, whose config git obeys.
		{"git", []string{".git", "*.git", "head", ".gitattributes", ".gitmodules", ".gitconfig", ".lfsconfig", ".hg", ".jj", ".svn"}},
		{"hook", []string{
			".githooks", ".husky", ".huskyrc*", ".pre-commit-config.y*ml", "lefthook*.y*ml", ".lefthook*", ".lintstagedrc*", ".overcommit.yml",
		}},
		{"shell", []string{
			".envrc", ".env", ".env.*", ".direnv", ".bashrc", ".bash_*", ".profile", ".zshrc", ".zshenv", ".zprofile", "config.fish",
			".tool-versions", "mise.toml", ".mise*", "activate", ".ssh", ".gdbinit", ".lldbinit", ".rprofile",
		}},
		{"build", []string{
			"makefile", "gnumakefile", "*.mk", "justfile", ".justfile", "taskfile.y*ml", "cmakelists.txt", "*.cmake", "meson.build",
			"configure", "configure.ac", "build.ninja", "*.bazel", "*.bzl", ".bazelrc", "flake.nix", "shell.nix", "default.nix",
			"package.json", "package-lock.json", "pnpm-*.yaml", "yarn.lock", ".npmrc", ".yarnrc*", ".yarn", ".pnpmfile.*", "node_modules",
			"*.config.js", "*.config.[cm]js", "*.config.ts", ".eslintrc*", ".prettierrc*", "binding.gyp", "deno.json*", "bunfig.toml",
			"setup.py", "setup.cfg", "pyproject.toml", "requirements*.txt", "tox.ini", "noxfile.py", "conftest.py", "*.pth",
			"sitecustomize.py", "usercustomize.py", "site-packages", "*.pyc",
			"cargo.toml", "build.rs", ".cargo", "rust-toolchain*", "go.mod", "go.work", "gemfile", "rakefile", "*.gemspec", "composer.json",
			"pom.xml", ".mvn", "*.gradle", "*.gradle.kts", "gradle-wrapper.*", "*.csproj", "directory.build.*",
			"dockerfile*", "containerfile", "*compose.y*ml", "vagrantfile", "*.tf",
		}},
		{"ci", []string{
			".github", ".gitlab-ci.yml", ".gitlab", ".gitea", ".forgejo", ".circleci", ".buildkite", ".ci", ".travis.yml", ".drone.yml",
			".woodpecker*", "jenkinsfile", "azure-pipelines.yml", "bitbucket-pipelines.yml", "cloudbuild.y*ml",
		}},
		{"editor", []string{
			".vscode", "*.code-workspace", ".devcontainer*", ".idea", ".zed", ".helix", ".vimrc", ".exrc", ".nvim.lua", ".nvimrc", ".dir-locals.el",
		}},
		{"agent", []string{
			"agents.md", "claude.md", "claude.local.md", "gemini.md", ".claude", ".codex", ".gemini", ".agents", ".cursor*", ".windsurf*",
			".clinerules", ".continue", ".aider*", ".mcp.json", "mcp.json", "opencode.json*", "copilot-instructions.md",
		}},
	}
}

// flagsOf says why the host might execute or obey what the sandbox has left at
// name. A deletion counts too: it may take a safeguard away.
func flagsOf(name string, n node) []string {
	var flags []string
	if n.isFile() && n.Mode&0o111 != 0 {
		flags = append(flags, flagExecutable)
	}
	elements := name
	if n.isLink() {
		if mayLeave(name, n.target) {
			flags = append(flags, flagLinkOut)
		}
		// A write through the link would go there.
		elements += "/" + n.target
	}
	names := strings.Split(strings.ToLower(elements), "/")
	for _, rule := range nameRules() {
		if slices.ContainsFunc(rule.patterns, func(pattern string) bool { return matchesAny(pattern, names) }) {
			flags = append(flags, rule.flag)
		}
	}
	return flags
}

func matchesAny(pattern string, names []string) bool {
	if !strings.ContainsAny(pattern, "*[") {
		return slices.Contains(names, pattern)
	}
	return slices.ContainsFunc(names, func(name string) bool {
		matched, _ := path.Match(pattern, name)
		return matched
	})
}

// mayLeave reports whether a link at name can lead out of the workspace. A ".."
// after a name can, since that name may be a link itself.
func mayLeave(name, target string) bool {
	depth := strings.Count(name, "/")
	for element := range strings.SplitSeq(target, "/") {
		switch element {
		case "", ".":
		case "..":
			if depth--; depth < 0 {
				return true
			}
		default:
			depth = 0
		}
	}
	return path.IsAbs(target)
}
