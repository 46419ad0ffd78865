package specflag

import (
	"errors"
	"strings"
	"unicode/utf8"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
)

// specFlag ties a flag to the field of a spec that it sets.
type specFlag struct {
	name string
	// field is the field's path, with the names that a spec file uses.
	field string
	// usage names the flag's value in backquotes. A flag without one is a switch.
	usage string
	// set is for a flag with a syntax of its own. Without it, the field's type decides
	// how the value is read, and a list is appended to.
	set func(spec *cordonv1.Spec, value string) error
}

// table lists the flags in the order of the help.
func table() []specFlag {
	return []specFlag{
		{"name", "name", "a `NAME` to use in place of the id", nil},
		{"workspace", "workspace", "work in a host directory: `DIR[:DST][:ro]`, at its own path by default (default: an empty one, which only --keep keeps)", applyWorkspace},
		{"mount", "mounts", "show a host path inside: `SRC[:DST][:ro|rw]`, read-only by default; repeatable", applyMount},
		{"volume", "volumes", "keep a directory between sandboxes: `NAME:DST[:SIZE][:ro][:nolock]`, where DST may start with ~; repeatable", applyVolume},
		{"tmpfs", "tmpfs", "add a private directory in memory: `DST:SIZE`; repeatable", applyTmpfs},
		{"hide", "hide", "cover `PATH` with an empty one; relative to the workspace; repeatable", nil},
		{"protect", "protect", "make `PATH` read-only; relative to the workspace; repeatable", nil},
		{"hold", "hold", "also hold writes to `PATTERN` for review, at any depth, or to an absolute host path; repeatable", nil},
		{"unguarded", "unguarded", "let commands write hooks, agents' settings and the other files that the host obeys", nil},
		{"filesystem", "filesystem", "how much of the host can be read: `MODE` is scoped (default) or full", nil},
		{"cow", "workspace.copy_on_write", "keep writes to the workspace apart, for diff and apply", nil},
		{"image", "image", "use `REF` as the root filesystem: a registry reference, or a path that starts with /, ./ or ~", SetImage},
		{"root", "image.root", "with --image, be uid 0 inside, so that packages can be installed", nil},
		{"nested", "nested", "let commands make sandboxes and containers of their own; implies --cow", nil},
		{"isolation", "isolation", "the kernel that runs the commands: `MODE` is native (default), or gvisor, which implies --cow", nil},
		{"keep", "keep", "keep the sandbox's own files on a disk, through stop, start and reboots, until its teardown", nil},
		{"disk", "disk_bytes", "put the sandbox's own files on a disk of `SIZE` (default: in memory; with --keep, up to 16GiB)", nil},
		{"max-disk", "max_disk_bytes", "with --keep, let the disk grow to at most `SIZE`, and reserve only what it needs (default: 16GiB)", nil},
		{"from", "from_snapshot", "begin with the files and the image of a `SNAPSHOT`", nil},
		{"files-only", "files_only", "leave out the processes that the snapshot has", nil},
		{"git", "workspace.git", "what is seen of the workspace's .git: `MODE` is readonly (default), sync, private, hidden or shared", nil},
		{"network", "network.mode", "`MODE` is none, allowlist or public (default: allowlist with --allow, --secret or --ask, else none)", nil},
		{"allow", "network.allow", "allow a `RULE` such as a.test, '*.a.test:443', localhost:5432 or 'GET https://a.test/x/**'; repeatable", nil},
		{"deny", "network.deny", "refuse a `RULE` even if it is allowed; repeatable", nil},
		{"allow-private", "network.allow_private", "let allowed names lead to the private addresses in `CIDR`; repeatable", nil},
		{"public-only", "network.public_only", "refuse any rule, now or later, that would lead to a private address or to the host", nil},
		{"ask", "network.ask", "hold connections to unlisted hosts until they are approved or rejected", nil},
		{"ask-timeout", "network.ask_timeout", "refuse a held connection after `DURATION` (default: 60s)", nil},
		{"real-addresses", "network.real_addresses", "resolve allowed names to their real addresses, for programs that refuse stand-ins", nil},
		{"explain", "network.explain", "tell a program on its stderr why it was refused a host, and how to have it allowed", nil},
		{"max-send", "network.max_send_bytes", "send at most `SIZE` to all hosts together", nil},
		{"max-send-per-host", "network.max_send_bytes_per_host", "send at most `SIZE` to each host", nil},
		{"broker", "broker.upstream", "relay 127.0.0.1:8787 inside to `UPSTREAM`: unix:PATH or HOST:PORT", nil},
		{"route", "routes", routeUsage, applyRoute},
		{"secret", "secrets", SecretUsage, applySecret},
		{"git-push", "network.git_push", GitPushUsage, nil},
		{"memory", "limits.memory_bytes", "limit memory and swap to `SIZE`, such as 512MiB", nil},
		{"pids", "limits.pids", "limit processes and threads to `N`", nil},
		{"cpus", "limits.cpus", "limit CPU time to `N` processors, such as 0.5", nil},
		{"env", "env", "set a variable: `K[=V]`, where K alone passes on its value here; repeatable", applyEnv},
		{"label", "labels", "attach `K=V` to the sandbox and its events; repeatable", applyLabel},
		{"annotation", "annotations", "store `K=V` with the sandbox, for your own programs; repeatable", applyAnnotation},
		{"user", "user", "run as `UID[:GID]`; only root may name somebody else", applyUser},
		{"max-age", "lifetime.max_age", "end the sandbox `DURATION` after its launch", nil},
		{"end-time", "lifetime.end_time", "end the sandbox at `TIME`: RFC 3339, or a duration from now", nil},
		{"end-action", "lifetime.end_action", "what to do at --end-time instead: `ACTION` is teardown, even with --keep; pause; or suspend, which saves a gVisor sandbox's memory", nil},
		{"idle-timeout", "lifetime.idle_timeout", "end the sandbox after `DURATION` with nothing running", nil},
	}
}

func (f specFlag) isSwitch() bool { return !strings.Contains(f.usage, "`") }

// edit applies one use of the flag to spec.
func (f specFlag) edit(spec *cordonv1.Spec, value string) error {
	var err error
	switch {
	case !utf8.ValidString(value):
		err = errors.New("the value is not UTF-8")
	case f.set != nil:
		err = f.set(spec, value)
	default:
		err = setField(spec, f.field, value)
	}
	if err == nil {
		return nil
	}
	// The values of these flags may hold a secret, so the error leaves them out.
	switch f.name {
	case "route", "secret":
		return cmdline.Usagef("--%s: %w", f.name, err)
	case "env":
		value, _, _ = strings.Cut(value, "=")
	}
	return cmdline.Usagef("--%s %s: %w", f.name, output.ShellQuote(value), err)
}
