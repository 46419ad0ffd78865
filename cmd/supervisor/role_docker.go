package main

import _ "github.com/cordon/cordon/internal/child/docker" // It registers its roles.
