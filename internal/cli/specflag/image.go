package specflag

import (
	"fmt"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/specfile"
)

// SetImage sets the spec's image from a path or a registry reference, told apart by
// spelling alone. If it looked for a file first, one that a workload left in the working
// directory could replace a reference.
func SetImage(spec *cordonv1.Spec, value string) (err error) {
	image := ensure(&spec.Image)
	image.Source, image.Reference = "", ""
	switch {
	case value == "":
		return cmdline.Usagef("give a path, or a reference to an image in a registry")
	case strings.ContainsRune("/.~", rune(value[0])):
		image.Source, err = specfile.HostPath(value, ".")
	case hasArchiveSuffix(value):
		return fmt.Errorf("%s would be looked for in a registry; write ./%[1]s for the file, or %[1]s:latest", value)
	default:
		image.Reference = value
	}
	return err
}

func hasArchiveSuffix(name string) bool {
	name = strings.TrimSuffix(strings.TrimSuffix(name, ".gz"), ".zst")
	return !strings.Contains(name, ":") && (strings.HasSuffix(name, ".tar") || strings.HasSuffix(name, ".tgz"))
}
