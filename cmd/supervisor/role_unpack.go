package main

import (
	_ "github.com/cordon/cordon/internal/child/layer"  // It registers its role.
	_ "github.com/cordon/cordon/internal/child/unpack" // It registers its role.
)
