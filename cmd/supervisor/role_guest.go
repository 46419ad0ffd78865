package main

import (
	_ "github.com/cordon/cordon/internal/child/bridge" // It registers its role.
	_ "github.com/cordon/cordon/internal/child/guest"  // Likewise.
)
