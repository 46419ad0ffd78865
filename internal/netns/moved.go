package netns

import "github.com/cordon/cordon/internal/model/policy"

// DefaultStandIns has moved.
var DefaultStandIns = policy.DefaultStandIns
