package specflag

import (
	"errors"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// applyVolume reads NAME:DST[:SIZE][:ro|rw][:nolock]. The options may come in any order.
func applyVolume(spec *cordonv1.Spec, value string) (err error) {
	parts := strings.Split(value, ":")
	switch {
	case strings.ContainsAny(parts[0], "/~") || strings.HasPrefix(value, "."):
		return errors.New("a volume has a name, not a path; for a host directory use --mount")
	case len(parts) < 2 || len(parts) > 5 || !strings.HasPrefix(parts[1], "/") && !strings.HasPrefix(parts[1]+"/", "~/"):
		return errors.New("want a name and a path inside, then optionally a size and :ro, as in cache:/cache or cache:~/.cache:2GiB")
	}
	volume := &cordonv1.VolumeMount{Name: parts[0], Target: parts[1]}
	for _, option := range parts[2:] {
		if option == "ro" || option == "rw" {
			volume.ReadOnly = option == "ro"
		} else if option == "nolock" {
			volume.Nolock = true
		} else if volume.SizeBytes, err = parseSize(option, minBareMemory); err != nil {
			return err
		}
	}
	spec.Volumes = append(spec.Volumes, volume)
	return nil
}
