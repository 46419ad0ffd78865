package main

import _ "github.com/cordon/cordon/internal/child/runsc" // It registers its role.
