package specflag

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/specfile"
)

// mountArg is SRC[:DST][:ro|rw]. A path with a colon needs a spec file.
type mountArg struct {
	source, target, access string
}

func parseMountArg(text string) (m mountArg, err error) {
	parts := strings.Split(text, ":")
	if last := len(parts) - 1; last > 0 && (parts[last] == "ro" || parts[last] == "rw") {
		m.access, parts = parts[last], parts[:last]
	}
	if len(parts) > 2 || len(parts) == 2 && !strings.HasPrefix(parts[1], "/") {
		return m, errors.New("want a host path, then optionally :/path/inside, then optionally :ro or :rw")
	}
	if len(parts) == 2 {
		m.target = parts[1]
	}
	m.source, err = specfile.HostPath(parts[0], ".")
	return m, err
}

func applyWorkspace(spec *cordonv1.Spec, value string) error {
	m, err := parseMountArg(value)
	workspace := ensure(&spec.Workspace)
	workspace.Source = m.source
	if m.target != "" {
		workspace.Target = m.target
	}
	if m.access != "" {
		workspace.ReadOnly = m.access == "ro"
	}
	return err
}

func applyMount(spec *cordonv1.Spec, value string) error {
	m, err := parseMountArg(value)
	spec.Mounts = append(spec.Mounts, &cordonv1.Mount{Source: m.source, Target: m.target, Writable: m.access == "rw"})
	return err
}

func applyTmpfs(spec *cordonv1.Spec, value string) error {
	target, sizeText, _ := strings.Cut(value, ":")
	if !strings.HasPrefix(target, "/") || sizeText == "" {
		return errors.New("want a path inside and a size, as in /cache:1GiB")
	}
	size, err := parseSize(sizeText, minBareMemory)
	spec.Tmpfs = append(spec.Tmpfs, &cordonv1.Tmpfs{Target: target, SizeBytes: size})
	return err
}

func applyEnv(spec *cordonv1.Spec, value string) error {
	return cmdline.AddEntry(&spec.Env, cmdline.ParseEnv, value)
}

func applyLabel(spec *cordonv1.Spec, value string) error {
	return cmdline.AddEntry(&spec.Labels, cmdline.ParseLabel, value)
}

// TakeUserName lets the --user of a command that runs a program also name a user of the image,
// which it stores in name. A number remains a user of the host, and goes to the spec.
func TakeUserName(cmd *cobra.Command, name *string) {
	flag := cmd.Flags().Lookup("user")
	toSpec := flag.Value
	flag.Usage = "run as `USER[:GROUP]`: with --root, a name in the image; or numbers of the host's, where only root may name somebody else"
	flag.Value = &valueFlag{Func: func(value string) error {
		if *name = ""; value == "" || value[0] == '-' || value[0] >= '0' && value[0] <= '9' {
			return toSpec.Set(value)
		}
		*name = value
		return nil
	}}
}

func applyUser(spec *cordonv1.Spec, value string) error {
	var ids []uint32
	for _, part := range strings.SplitN(value, ":", 2) {
		id, err := strconv.ParseUint(part, 10, 32)
		if err != nil {
			return fmt.Errorf("want numeric ids, as in 1000 or 1000:1000, not %q; a user of the image is named with run or exec", part)
		}
		ids = append(ids, uint32(id))
	}
	spec.User = &cordonv1.User{Uid: ids[0]}
	if len(ids) == 2 {
		spec.User.Gid = proto.Uint32(ids[1])
	}
	return nil
}
