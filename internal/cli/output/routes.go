package output

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// Routes describes each route in one line, without its secret.
func Routes(routes []*cordonv1.Route) (lines []string) {
	for _, r := range routes {
		parts := []string{fmt.Sprintf("/%s/ to %s, with %s from %s", r.GetName(), r.GetUrl(), r.GetHeader(), cmp.Or(r.GetSecret().GetFile(), "the client"))}
		if name := r.GetSecret().GetOperator(); name != "" {
			parts[0] = fmt.Sprintf("/%s/ to the operator's route %s", r.GetName(), name)
		}
		if scope := slices.Concat(r.GetMethods(), r.GetPaths()); len(scope) > 0 {
			parts = append(parts, "only "+strings.Join(scope, " "))
		}
		if r.GetMaxTokens() > 0 {
			parts = append(parts, "at most "+Plural(r.GetMaxTokens(), "token"))
		}
		lines = append(lines, strings.Join(parts, "; "))
	}
	return lines
}
