package config

import (
	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/internal/model/yamlfile"
)

// refuseEmptyRoots refuses a shared_roots key with no entries. Commenting out the last
// entry must not share every path.
func refuseEmptyRoots(top *yaml.Node) error {
	pairs, err := yamlfile.Pairs(top)
	for _, pair := range pairs {
		if pair.Key.Value == "shared_roots" && yamlfile.IsNull(pair.Value) {
			return yamlfile.Errorf(pair.Key, "shared_roots has no value: write [] to share nothing, or remove the key to share everything")
		}
	}
	return err
}
