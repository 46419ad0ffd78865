package config

import (
	"path/filepath"
	"slices"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// GVisor is the operator's configuration of the gVisor back end.
type GVisor struct {
	// Runsc is the program's path. If it is empty, the usual directories are searched.
	Runsc          string `yaml:"runsc"`
	Required       bool   `yaml:"required"`
	RequiredUsers  []UID  `yaml:"required_users"`
	RequiredGroups []GID  `yaml:"required_groups"`
	// Spares, unless nil, takes the place of Config.Spares.
	Spares *int `yaml:"spares"`
}

// IsRequiredOf reports whether all of a caller's sandboxes must run under gVisor.
func (g *GVisor) IsRequiredOf(uid uint32, gids []uint32) bool {
	return g.Required || slices.Contains(g.RequiredUsers, UID(uid)) ||
		slices.ContainsFunc(gids, func(gid uint32) bool { return slices.Contains(g.RequiredGroups, GID(gid)) })
}

func (g *GVisor) check(problems *errdefs.Problems) {
	if g.Spares != nil && (*g.Spares < 0 || *g.Spares > maxSpares) {
		problems.Addf("gvisor.spares", "%d is not between 0 and %d", *g.Spares, maxSpares)
	}
	if g.Runsc != "" && !filepath.IsAbs(g.Runsc) {
		problems.Addf("gvisor.runsc", "%q is not an absolute path", g.Runsc)
	}
}
